"""Measures the highest packet rate at which `yarnsniff live` loses no call, and its memory growth.

    sudo python benchmarks/live.py rates CAPTURE.pcap     # an Ethernet capture, not compressed
    sudo python benchmarks/live.py churn --minutes 10

tcpreplay sends over a veth pair between two network namespaces, which exist only during the run.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import takewhile
from pathlib import Path
from typing import IO

from yarnsniff.capture import CaptureFiles
from yarnsniff.capture.segment import FIN, RST, reverse_flow
from yarnsniff.capture.writer import PcapngWriter
from yarnsniff.dissect.segment_fields import FLAGS, FLOW

YARNSNIFF = [sys.executable, "-m", "yarnsniff"]
CHURN_SOURCE = Path(__file__).parent.parent / "captures" / "3.4.2-mapreduce.pcap"
HIGHER_RATES = (100_000, 150_000, 200_000, 300_000, 400_000, 600_000)
MEMORY_LIMIT_MIB = 200


class VethPair:
    def __init__(self, sender: str, listener: str) -> None:
        self._sender, self._listener = (["ip", "netns", "exec", name] for name in (sender, listener))

    def build_tcpreplay_command(self, capture: Path, rate: int, *options: str) -> list[str]:
        rate_options = [
            f"--pps={rate}",
            f"--pps-multi={max(1, rate // 1000)}",
            "--timer=nano",
            "--preload-pcap",
        ]
        return [*self._sender, "tcpreplay", "-i", "wire", *rate_options, *options, str(capture)]

    @contextmanager
    def start_live(self, options: list[str], output: IO[bytes] | int) -> Iterator[subprocess.Popen[str]]:
        command = [*self._listener, *YARNSNIFF, "live", "-i", "wire", *options]
        with subprocess.Popen(command, stdout=output, stderr=subprocess.PIPE, text=True) as live:
            try:
                assert live.stderr
                lines = takewhile(lambda line: not line.startswith("listening"), live.stderr)
                if (messages := "".join(lines)).startswith("Error") or live.poll() is not None:
                    sys.exit(messages)
                yield live
            finally:
                live.terminate()


@contextmanager
def create_veth_pair() -> Iterator[VethPair]:
    def run_ip(command: str) -> None:
        subprocess.run(["ip", *command.split()], check=True)

    sender, listener = (f"yarnsniff-{role}-{os.getpid()}" for role in ("send", "listen"))
    with ExitStack() as stack:
        for name in (sender, listener):
            run_ip(f"netns add {name}")
            stack.callback(run_ip, f"netns del {name}")
        run_ip(f"-n {sender} link add name wire type veth peer name wire netns {listener}")
        for name in (sender, listener):
            run_ip(f"-n {name} link set dev wire mtu 65535 addrgenmode none up")
        run_ip(f"-n {listener} link set dev lo up")
        yield VethPair(sender, listener)


def build_monitor_options(directory: str) -> list[str]:
    """Return the options of a monitor that is left running: metrics, findings and the recorder."""
    recorder_options = ["--record", directory, "--ring-size", "64M", "--trigger", "slow"]
    return ["--quiet", "--metrics", "0", "--findings", *recorder_options]


def parse_call_count(summary: str) -> int:
    return int(re.findall(r"\), ([\d,]+) calls", summary)[-1].replace(",", ""))


def is_lossless(
    veth_pair: VethPair, capture: Path, options: list[str], rate: int, loop_count: int, call_count: int
) -> bool:
    with tempfile.TemporaryFile() as output, veth_pair.start_live(options, output) as live:
        command = veth_pair.build_tcpreplay_command(capture, rate, f"--loop={loop_count}", "--unique-ip")
        report = subprocess.run(command, check=True, capture_output=True, text=True).stdout
        live.terminate()
        stderr = live.communicate()[1]
    sent_rate = float(re.findall(r"([\d.]+) pps", report)[0])
    drop_count = re.findall(r"([\d,]+) packets dropped by the kernel", stderr)[-1]
    seen_count = parse_call_count(stderr)
    calls = f"{seen_count:,} of {call_count * loop_count:,} calls"
    print(f"  {sent_rate:9,.0f} packets/s: {calls}, {drop_count} packets dropped", flush=True)
    return seen_count == call_count * loop_count and drop_count == "0"


def measure_rates(veth_pair: VethPair, arguments: argparse.Namespace) -> bool:
    source = CaptureFiles([arguments.capture])
    packet_count = max(batch.last_packet_number for batch in source)
    is_target_met = True
    summary = subprocess.run(
        [*YARNSNIFF, "stats", arguments.capture], capture_output=True, text=True, check=True
    )
    call_count = parse_call_count(summary.stderr)
    directory = tempfile.TemporaryDirectory()
    targets = {
        "listing": ([], 50_000),
        "json": (["--json"], 20_000),
        "monitor": (build_monitor_options(directory.name), 50_000),
    }
    for mode in arguments.modes or targets:
        options, target = targets[mode]
        print(mode)
        highest_rate = 0
        for rate in (target, *(rate for rate in (50_000, 75_000, *HIGHER_RATES) if rate > target)):
            # Long enough that the kernel's buffer cannot hide a listener that is too slow.
            loop_count = max(1, round(rate * arguments.seconds / packet_count))
            if not is_lossless(veth_pair, arguments.capture, options, rate, loop_count, call_count):
                break
            highest_rate = rate
        print(f"  highest lossless tcpreplay rate: {highest_rate:,} packets/s (target {target:,})")
        is_target_met = is_target_met and highest_rate >= target
    directory.cleanup()
    return is_target_met


def write_short_connections(path: Path) -> None:
    """Write the connections that close in CHURN_SOURCE. Each loop sends them from new addresses."""
    batches = list(CaptureFiles([CHURN_SOURCE], keep_packets=True))
    closed_flows = {
        segment[FLOW] for batch in batches for segment in batch.segments if segment[FLAGS] & (FIN | RST)
    }
    closed_flows |= set(map(reverse_flow, closed_flows))
    with path.open("wb") as file:
        writer = PcapngWriter(file)
        for packet in (
            packet for batch in batches for packet in batch.packets if packet.flow in closed_flows
        ):
            writer.write(packet)


def read_resident_mib(pid: int) -> float:
    return int(re.findall(r"VmRSS:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) / 1024


def measure_churn(veth_pair: VethPair, arguments: argparse.Namespace) -> bool:
    seconds, samples = round(arguments.minutes * 60), []
    with tempfile.TemporaryDirectory() as directory:
        capture = Path(directory, "churn.pcapng")
        write_short_connections(capture)
        options = build_monitor_options(directory) if arguments.monitor else ["--json"]
        with veth_pair.start_live(options, subprocess.DEVNULL) as live:
            command = veth_pair.build_tcpreplay_command(
                capture, arguments.rate, "--loop=0", "--unique-ip", f"--duration={seconds}"
            )
            with subprocess.Popen(command, stdout=subprocess.DEVNULL):
                for step in range(1, 11):
                    time.sleep(seconds / 10)
                    samples.append(read_resident_mib(live.pid))
                    print(f"{step * seconds / 600:5.1f} min {samples[-1]:6.1f} MiB", flush=True)
            live.terminate()
            print(live.communicate()[1])
    print(f"peak {max(samples):.0f} MiB; {samples[-1] - samples[4]:+.1f} MiB over the second half")
    return max(samples) < MEMORY_LIMIT_MIB and samples[-1] < samples[4] * 1.05


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    modes = parser.add_subparsers(required=True)
    mode = modes.add_parser("rates", help="the highest rates at which no call is lost")
    mode.add_argument("capture", type=Path)
    mode.add_argument("modes", nargs="*", choices=["listing", "json", "monitor"])
    mode.add_argument("--seconds", type=float, default=15, help="duration of the traffic at each rate")
    mode.set_defaults(run=measure_rates)
    mode = modes.add_parser("churn", help="resident memory while connections open and close")
    mode.add_argument("--minutes", type=float, default=10)
    mode.add_argument("--rate", type=int, default=10_000, help="packets/s")
    mode.add_argument("--monitor", action="store_true", help="with metrics, findings and the flight recorder")
    mode.set_defaults(run=measure_churn)
    arguments = parser.parse_args()
    with create_veth_pair() as veth_pair:
        sys.exit(0 if arguments.run(veth_pair, arguments) else 1)


if __name__ == "__main__":
    main()
