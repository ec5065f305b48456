"""Tez scenarios, which run its OrderedWordCount example."""

import shutil
from functools import partial

from yarnsniff.lab.cache import get_or_create_entry
from yarnsniff.lab.releases import format_dependencies, format_pom, run_maven

from .recorder import Scenario

VERSION = "0.10.5"
HADOOP_EXCLUSION = (
    "<exclusions><exclusion><groupId>org.apache.hadoop</groupId><artifactId>*</artifactId>"
    "</exclusion></exclusions>"
)
PROPERTIES = {
    "tez.ignore.lib.uris": "true",
    "tez.use.cluster.hadoop-libs": "true",
    "tez.am.launch.cmd-opts": "-XX:+UseSerialGC",  # the default selects a second garbage collector
    "tez.task.launch.cmd-opts": "-XX:+UseSerialGC",
    "tez.am.resource.memory.mb": 768,
    "tez.task.resource.memory.mb": 512,
    "tez.am.max.app.attempts": 1,
    "tez.am.task.max.failed.attempts": 2,
}


def fetch_jars():
    """Return the directory of Tez's jars and their dependencies, downloading them on first use."""
    artifacts = [f"org.apache.tez:{module}:{VERSION}" for module in ("tez-examples", "tez-dag")]
    pom = format_pom(format_dependencies(artifacts, HADOOP_EXCLUSION))
    return get_or_create_entry(f"tez-{VERSION}", partial(run_maven, "copy-dependencies", pom))


def submit(cluster, input_name="words.txt", properties=None, **options):
    scratch = cluster.directory / "scratch"
    (scratch / "words.txt").write_text("to be or not to be\n")
    shutil.rmtree(scratch / "counts", ignore_errors=True)
    paths = {
        "tez.cluster.additional.classpath.prefix": fetch_jars() / "*",
        "tez.staging-dir": cluster.directory / "tez-staging",
    }
    flags = [f"-D{key}={value}" for key, value in (PROPERTIES | paths | (properties or {})).items()]
    return cluster.start_java(
        *("org.apache.tez.examples.OrderedWordCount", *flags, scratch / input_name, scratch / "counts"),
        classpath=[fetch_jars() / "*"],
        user="yarn",  # Tez requires that the user owns the staging directory
        **options,
    )


SCENARIOS = [
    Scenario(
        "tez-am-class-not-found",
        "Tez's jars are not on the AM's class path",
        "Could not find or load main class org.apache.tez.dag.app.DAGAppMaster",
        partial(submit, properties={"tez.cluster.additional.classpath.prefix": "/opt/tez/*"}),
    ),
    Scenario(
        "tez-input-missing",
        "A vertex fails to initialize, because its input path does not exist",
        "InvalidInputException: Input path does not exist",
        partial(submit, input_name="missing.txt"),
    ),
    Scenario(
        "tez-sort-buffer-above-heap",
        "Each task attempt fails, because tez.runtime.io.sort.mb exceeds its heap",
        "tez.runtime.io.sort.mb 2048 should be larger than 0",
        partial(submit, properties={"tez.runtime.io.sort.mb": 2048}),
    ),
]
