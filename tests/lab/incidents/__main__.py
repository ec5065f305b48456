"""Command line that records incidents by name."""

import argparse
from pathlib import Path

from . import connections, long_sessions, nodes, scheduling, tokens  # noqa: F401 (they register incidents)
from .recorder import INCIDENTS

parser = argparse.ArgumentParser(
    prog="python -m tests.lab.incidents", description="Record incidents, as root."
)
parser.add_argument("output_directory", type=Path, help="the directory for NAME.pcap and NAME.log")
parser.add_argument("names", nargs="+", choices=[*INCIDENTS, "all"], metavar="NAME", help="%(choices)s")
arguments = parser.parse_args()
arguments.output_directory.mkdir(parents=True, exist_ok=True)
for name in INCIDENTS if "all" in arguments.names else arguments.names:
    print(INCIDENTS[name].record(arguments.output_directory), flush=True)
