"""Command line that records framework scenarios by name, all on one cluster."""

import argparse
from pathlib import Path

from . import flink, spark, tez
from .recorder import create_cluster, record_scenario

SCENARIOS = {scenario.name: scenario for module in (spark, flink, tez) for scenario in module.SCENARIOS}

parser = argparse.ArgumentParser(
    prog="python -m tests.lab.frameworks", description="Record Spark, Flink and Tez jobs, as root."
)
parser.add_argument("output_directory", type=Path, help="for NAME.pcap.xz, NAME.log and failures.toml")
parser.add_argument("names", nargs="+", choices=[*SCENARIOS, "all"], metavar="NAME", help="%(choices)s")
arguments = parser.parse_args()
arguments.output_directory.mkdir(parents=True, exist_ok=True)
with create_cluster() as cluster:
    for name in SCENARIOS if "all" in arguments.names else arguments.names:
        print(record_scenario(cluster, SCENARIOS[name], arguments.output_directory), flush=True)
