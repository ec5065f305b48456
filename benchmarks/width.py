"""Measures each interface on each type of input, and how time and memory scale. Exits 1 on a missed target.

python benchmarks/width.py [inputs] [interfaces] [growth] [jobs] [--runs N]
"""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import inputs
from timing import YARNSNIFF, Cost, aggregate_costs, describe_machine, measure_command

MAX_STARTUP_SECONDS, MAX_PEAK_MIB = 0.3, 300
MAX_TIME_GROWTH, MAX_MEMORY_GROWTH = 12, 1.5
MAX_COMMAND_RATIO, MAX_INPUT_RATIO = 2, 3  # to the time of `read --json` on the load
MIN_SPEEDUP, MAX_SERIAL_SHARE = 1.7, 0.15

READ = "import sys, yarnsniff\nfor call in yarnsniff.read(sys.argv[1]): "
SNIFF = (
    "import sys; from scapy.sendrecv import sniff; from yarnsniff.dissect import HadoopRPCSession\n"
    "sniff(offline=sys.argv[1], session=HadoopRPCSession, store=False)"
)
COMMANDS: dict[str, list[object]] = {
    "`read`": [*YARNSNIFF, "read"],
    "`read --json`": [*YARNSNIFF, "read", "--json"],
    "`read -v`": [*YARNSNIFF, "read", "-v"],
    "`read --app 3`": [*YARNSNIFF, "read", "--app", "3"],
    "`stats`": [*YARNSNIFF, "stats"],
    "`stats --fields`": [*YARNSNIFF, "stats", "--fields"],
    "`sessions`": [*YARNSNIFF, "sessions"],
    "`extract`": [*YARNSNIFF, "extract", "--app", "1", "-o", inputs.CACHE_DIRECTORY / "session.jsonl"],
    "`extract --cluster`": [
        *YARNSNIFF,
        "extract",
        "--cluster",
        "-o",
        inputs.CACHE_DIRECTORY / "cluster.jsonl",
    ],
    "`timeline`": [*YARNSNIFF, "timeline"],
    "`diagnose`": [*YARNSNIFF, "diagnose"],
    "`diagnose --html`": [*YARNSNIFF, "diagnose", "--html", inputs.CACHE_DIRECTORY / "report.html"],
    "`export --parquet`": [*YARNSNIFF, "export", "--parquet", inputs.CACHE_DIRECTORY / "calls.parquet"],
    "`export --pcapng`": [*YARNSNIFF, "export", "--pcapng", inputs.CACHE_DIRECTORY / "calls.pcapng"],
}
INTERFACES: dict[str, list[object]] = {
    **COMMANDS,
    "`yarnsniff.read()`, names": [sys.executable, "-c", READ + "call.method"],
    "`yarnsniff.read()`, bodies": [sys.executable, "-c", READ + "call.request, call.response"],
    "scapy's `sniff`": [sys.executable, "-c", SNIFF],
}
INPUTS = {
    "the load": (inputs.generate_load, []),
    "the load, gzip": (inputs.generate_gzip, []),
    "the load, pcapng": (inputs.generate_pcapng, []),
    "the load, from a pipe": (inputs.generate_load, ["-"]),
    "the load, joined mid-stream": (inputs.generate_mid_stream, []),
    "bodies that never repeat": (inputs.generate_unique_bodies, []),
    "four responses of 20 MB": (inputs.generate_large_responses, []),
    "100,000 short connections": (inputs.generate_short_connections, []),
    "99% non-RPC traffic": (inputs.generate_mostly_non_rpc, []),
    "wrapped (integrity)": (inputs.generate_wrapped, []),
    "encrypted, `--keytab`": (inputs.generate_encrypted, ["--keytab", inputs.KEYTAB]),
}
missed_targets: list[str] = []


def measure_cost(command: list[object], runs: int, stdin_path: Path | None = None) -> Cost:
    return aggregate_costs([measure_command(command, stdin_path) for _ in range(runs)])


def print_row(*cells: object) -> None:
    texts = (
        f"{cell.seconds:.2f} s, {cell.peak_mib:.0f} MiB" if isinstance(cell, Cost) else cell for cell in cells
    )
    print("| " + " | ".join(map(str, texts)) + " |", flush=True)


def print_heading(*titles: str) -> None:
    print()
    print_row(*titles)
    print("|---" * len(titles) + "|")


def check_target(name: str, value: float, limit: float) -> None:
    if value > limit:
        missed_targets.append(f"{name}: {value:.2f}, over {limit:.2f}")


def time_inputs(runs: int) -> None:
    names = ["`read`", "`read --json`", "`stats`", "`diagnose`"]
    print_heading("Input", "MB", *names)
    json_seconds = {}
    for title, (generate, options) in INPUTS.items():
        path = generate()
        arguments, stdin_path = (options, path) if "-" in options else ([*options, path], None)
        costs = [measure_cost([*INTERFACES[name], *arguments], runs, stdin_path) for name in names]
        print_row(title, round(path.stat().st_size / 1e6), *costs)
        json_seconds[title] = costs[names.index("`read --json`")].seconds
        check_target(title, max(cost.seconds for cost in costs) / json_seconds["the load"], MAX_INPUT_RATIO)


def measure_interfaces(path: Path, runs: int) -> dict[str, Cost]:
    """Interleave the runs, so that a slow phase of the host does not distort the ratios."""
    rounds = [[measure_command([*command, path]) for command in INTERFACES.values()] for _ in range(runs)]
    return dict(zip(INTERFACES, map(aggregate_costs, map(list, zip(*rounds, strict=True))), strict=True))


def time_interfaces(runs: int) -> None:
    print_heading("Interface", "A small capture", "The load")
    help_cost = measure_cost([*YARNSNIFF, "--help"], runs)
    print_row("`--help`", help_cost, "")
    small, large = (measure_interfaces(path, runs) for path in (inputs.SMALL_CAPTURE, inputs.generate_load()))
    for name in INTERFACES:
        print_row(name, small[name], large[name])
    check_target("--help", help_cost.seconds, MAX_STARTUP_SECONDS)
    check_target("a small capture", small["`read`"].seconds, MAX_STARTUP_SECONDS)
    check_target("stats", large["`stats`"].seconds, large["`read`"].seconds)
    for name in COMMANDS:
        check_target(name, large[name].seconds / large["`read --json`"].seconds, MAX_COMMAND_RATIO)


def time_growth(runs: int) -> None:
    print_heading("Command", "The load", "Ten times the load", "Time", "Memory", "A day-long session")
    for name, command in COMMANDS.items():
        baseline, tenfold, day_long = (
            measure_cost([*command, path], runs)
            for path in (inputs.generate_load(), inputs.generate_tenfold_load(), inputs.DAY_LONG_CAPTURE)
        )
        time_growth_ratio, memory_growth_ratio = (
            tenfold.seconds / baseline.seconds,
            tenfold.peak_mib / baseline.peak_mib,
        )
        print_row(
            name, baseline, tenfold, f"{time_growth_ratio:.1f}x", f"{memory_growth_ratio:.2f}x", day_long
        )
        check_target(f"{name}, growth of time", time_growth_ratio, MAX_TIME_GROWTH)
        check_target(f"{name}, growth of memory", memory_growth_ratio, MAX_MEMORY_GROWTH)
        check_target(f"{name}, peak MiB", max(tenfold.peak_mib, day_long.peak_mib), MAX_PEAK_MIB)


def time_jobs(runs: int) -> None:
    """Compare two workers with one process, and with two independent processes, which bound the speed-up.

    The serial share is the one that explains the difference by Amdahl's law (the Karp-Flatt metric).
    Two processes that each read one shard from a file of its own show the gain without any communication.
    """
    bounds = ("Separate shards", "Two independent runs")
    print_heading("Command", "`--jobs 1`", "`--jobs 2`", "Speed-up", *bounds, "Serial share")
    for name in ("`read`", "`read --json`", "`diagnose`"):
        serial, parallel = ([*COMMANDS[name], inputs.generate_load(), "--jobs", jobs] for jobs in (1, 2))
        shards = [[*COMMANDS[name], path, "--jobs", 1] for path in inputs.generate_load_shards().iterdir()]
        with ThreadPoolExecutor(2) as pool:
            rounds = [
                [
                    max(pool.map(measure_command, group))
                    for group in ([serial], [parallel], shards, [serial] * 2)
                ]
                for _ in range(runs)
            ]
        one, two, split, pair = (aggregate_costs(list(costs)).seconds for costs in zip(*rounds, strict=True))
        speedup, max_speedup = one / two, 2 * one / pair
        serial_share = (1 / speedup - 1 / max_speedup) / (1 - 1 / max_speedup)
        ratios = (f"{ratio:.2f}x" for ratio in (speedup, one / split, max_speedup))
        print_row(name, f"{one:.2f} s", f"{two:.2f} s", *ratios, f"{serial_share:.0%}")
        check_target(f"{name}, time of two jobs", 1 / speedup, 1 / MIN_SPEEDUP)
        check_target(f"{name}, serial share", serial_share, MAX_SERIAL_SHARE)


def main() -> None:
    tables = {"inputs": time_inputs, "interfaces": time_interfaces, "growth": time_growth, "jobs": time_jobs}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", metavar="|".join(tables))
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    print(f"{describe_machine()}; median wall time of {arguments.runs} runs; peak RSS of the largest process")
    for name in arguments.tables or tables:
        tables[name](arguments.runs)
    if missed_targets:
        sys.exit("\nTargets missed:\n" + "\n".join(missed_targets))


if __name__ == "__main__":
    main()
