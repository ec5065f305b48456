"""200 copies of an AM that heartbeats every 100 ms, from one process, against the lab's ResourceManager.

    python benchmarks/load.py        # starts Hadoop 3.4.2 in the lab; needs Java and Maven

Exits 1 if a copy failed, they did not all run at once, or an application is still running.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from benchmarks.replay import build_heartbeat_session
from benchmarks.timing import YARNSNIFF, describe_machine
from tests.lab import Cluster
from yarnsniff.replay import dumps

COPY_COUNT, HEARTBEAT_COUNT, HEARTBEAT_INTERVAL = 200, 300, 0.1


def main() -> None:
    with Cluster("3.4.2") as cluster, tempfile.TemporaryDirectory() as directory:
        session = Path(directory, "heartbeats.jsonl")
        session.write_bytes(dumps(build_heartbeat_session(HEARTBEAT_COUNT, HEARTBEAT_INTERVAL)))
        command = [
            *YARNSNIFF,
            "replay",
            session,
            "--target",
            cluster.rm,
            "--copies",
            str(COPY_COUNT),
            "--json",
        ]
        report = json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)
        application_count, running_count = len(cluster.applications()), len(cluster.running_applications())
    delay_report = report["delays"]
    print(describe_machine())
    print(f"{report['as_recorded']} of {COPY_COUNT} copies as recorded, {report['peak_concurrency']} at once")
    print(f"{report['seconds']:.1f} s, and {report['cpu_seconds']:.1f} s of CPU")
    print(f"the RM lists {application_count} applications, and {running_count} are left running")
    delays = {name: delay_report[name] for name in ("late", "waited", "slow_to_read")}
    for name, percentiles in ({"allocate": report["latency"]["allocate"]} | delays).items():
        print(f"{name:<13}", *(f"{key} {percentiles[key] * 1000:7.2f} ms " for key in ("p50", "p99", "max")))
    print(*(f"{key} {delay_report[key]:,}" for key in ("on_time", "delayed_by_replay", "delayed_by_target")))
    sys.exit(
        bool(running_count)
        or {report["as_recorded"], report["peak_concurrency"], application_count} != {COPY_COUNT}
    )


if __name__ == "__main__":
    main()
