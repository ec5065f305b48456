"""Record one small job, with the ground truth of its calls from Hadoop's own classes."""

import gzip
import os
import shutil
import subprocess
from pathlib import Path

from yarnsniff.lab import Cluster, LabError, jvm
from yarnsniff.lab.releases import SHELL_MODULE, fetch_jars, is_legacy, list_modules

ORACLE_DIRECTORY = Path(__file__).with_name("oracle")


def run_oracle(release, capture, tee=None):
    """Return one JSON line for each call in `capture`. `tee` is the file that SaslTee.java wrote."""
    env = os.environ | {"JAVA_HOME": str(jvm.get_home())} | ({"TEE": str(tee)} if tee else {})
    command = [ORACLE_DIRECTORY / "truth", "calls", fetch_jars(release), capture]
    result = subprocess.run(command, env=env, capture_output=True, encoding="utf-8", check=False)
    if result.returncode or "WARNING" in result.stderr:
        raise LabError("the oracle could not decode every call", result.stderr)
    return result.stdout


def record_job(release, output, kerberos=None):
    """Record DistributedShell on one node, or MapReduce if `release` lacks it. Return the files written."""
    if is_legacy(release):
        raise LabError("the oracle decodes only RPC version 9, which Hadoop 2.1 introduced")
    cluster = Cluster(release, network="bridge", hostnames=True, heartbeat_ms=1000, kerberos=kerberos)
    cluster.shuffle = SHELL_MODULE not in list_modules(release)
    if kerberos:
        cluster.java_classpath = [jvm.compile_java(release, [ORACLE_DIRECTORY / "SaslTee.java"])]
        cluster.java_options = ["SaslTee"]
    try:
        cluster.create()
        cluster.start_daemons(["rm"])
        with cluster.capture(cluster.directory / "job.pcap", host="nm1") as capture:
            cluster.start_daemons(["nm1"])
            if cluster.shuffle:
                cluster.run_mapreduce("pi", 2, 10, host="nm1")
            else:
                cluster.shell("-shell_command", "true", "-num_containers", 2, host="nm1")
            cluster.wait_for_log("nm1", "to FINISHED")
        calls = run_oracle(release, capture, cluster.directory / "sasl.tee" if kerberos else None)
        truth_path = output.with_suffix(".truth.jsonl.gz")
        truth_path.write_bytes(gzip.compress(calls.encode(), mtime=0))
        paths = [shutil.copyfile(capture, output), truth_path]
        if kerberos:
            paths.append(shutil.copyfile(cluster.get_keytab("yarn"), output.with_suffix(".yarn.keytab")))
        return paths
    finally:
        cluster.stop()
