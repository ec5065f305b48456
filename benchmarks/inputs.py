"""Generates the benchmark captures from real traffic, and caches them in a temporary directory.

Checksums are not recomputed: neither yarnsniff nor tshark checks them by default.
"""

import gzip
import lzma
import random
import struct
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Iterator
from functools import wraps
from itertools import chain, count, islice
from pathlib import Path

import yarnsniff
from yarnsniff.capture import CaptureFiles, Packet
from yarnsniff.capture.segment import ACK, FIN, SYN
from yarnsniff.capture.shards import get_shard_index
from yarnsniff.wire import v9
from yarnsniff.wire.events import ConnectionContext, Response

BENCHMARK_DIRECTORY = Path(__file__).parent
CAPTURES = BENCHMARK_DIRECTORY.parent / "captures"
CACHE_DIRECTORY = Path(tempfile.gettempdir(), "yarnsniff-benchmarks")
SMALL_CAPTURE = CAPTURES / "3.4.2-shell.pcap"
DAY_LONG_CAPTURE = BENCHMARK_DIRECTORY / "day-long-session.pcap.xz"  # 100,000 heartbeats of one AM
KEYTAB = CAPTURES / "3.4.2-kerberos-privacy.yarn.keytab"
ETHERNET, COOKED_V2 = 1, 276
LINK_HEADER_SIZES = {ETHERNET: 14, COOKED_V2: 20}
START_TIME, MAX_SEGMENT_SIZE = 1.8e9, 1448

Frames = Iterable[tuple[float, bytes]]


def cache_capture(write_capture: Callable[[Path], None]) -> Callable[[], Path]:
    """Return a function that returns the cached capture's path, calling `write_capture` if it is absent."""

    @wraps(write_capture)
    def get_path() -> Path:
        target = CACHE_DIRECTORY / write_capture.__name__.removeprefix("generate_")
        if not target.exists():
            CACHE_DIRECTORY.mkdir(exist_ok=True)
            write_capture(target.with_suffix(".part"))
            target.with_suffix(".part").rename(target)
        return target

    return get_path


def write_pcap(path: Path, frames: Frames, link_type: int = ETHERNET) -> None:
    with path.open("wb") as file:
        file.write(struct.pack("<IHHiIII", 0xA1B2C3D4, 2, 4, 0, 0, 262144, link_type))
        for time, data in frames:
            file.write(struct.pack("<IIII", *divmod(round(time * 1e6), 10**6), len(data), len(data)) + data)


def iter_packets(path: Path) -> Iterator[Packet]:
    return (packet for batch in CaptureFiles([path], keep_packets=True) for packet in batch.packets)


def repeat_capture(path: Path, copy_count: int) -> Frames:
    """Yield `copy_count` consecutive copies of the IPv4 packets in `path`, each with other addresses."""
    originals = [packet for packet in iter_packets(path) if packet.flow and len(packet.flow) == 12]
    duration = originals[-1].time - originals[0].time + 1
    for copy in range(copy_count):
        network = (0x0B00 + copy).to_bytes(2, "big")
        for packet in originals:
            data, offset = packet.data, LINK_HEADER_SIZES[packet.link_type] + 12
            readdressed = (
                data[:offset] + network + data[offset + 2 : offset + 4] + network + data[offset + 6 :]
            )
            yield packet.time + copy * duration, readdressed


class SyntheticConnection:
    """A synthetic TCP connection that carries real messages."""

    def __init__(self, number: int, timestamps: Iterator[float], port: int = 8032) -> None:
        client = (0x0A400000 + number // 20000).to_bytes(4, "big"), 32768 + number % 20000
        self._endpoints = {True: client, False: (bytes([10, 9, 0, 10]), port)}
        self._next_sequence, self._timestamps = {True: 1000, False: 5000}, timestamps

    def send(self, from_client: bool, data: bytes, flags: int = ACK) -> Frames:
        (source, sport), (target, dport) = self._endpoints[from_client], self._endpoints[not from_client]
        for offset in range(0, len(data) or 1, MAX_SEGMENT_SIZE):
            payload = data[offset : offset + MAX_SEGMENT_SIZE]
            sequence_and_ack = (
                self._next_sequence[from_client] % 2**32,
                self._next_sequence[not from_client] % 2**32,
            )
            ip = struct.pack("!HBBHIBBH", 0x0800, 0x45, 0, 40 + len(payload), 0, 64, 6, 0) + source + target
            tcp = struct.pack("!HHIIBBHI", sport, dport, *sequence_and_ack, 0x50, flags, 65535, 0)
            self._next_sequence[from_client] += len(payload) + bool(flags & (SYN | FIN))
            yield next(self._timestamps), bytes(12) + ip + tcp + payload

    def send_calls(self, calls: Iterable[tuple[yarnsniff.Call, bytes, bytes]]) -> Frames:
        yield from chain(self.send(True, b"", SYN), self.send(False, b"", SYN | ACK))
        header = v9.write_preamble(False) + v9.write_context(bytes(16), ConnectionContext(None, "alice"))
        yield from self.send(True, header)
        for number, (call, request, response) in enumerate(calls):
            yield from self.send(
                True, v9.write_request(number, bytes(16), call.protocol, call.method, request)
            )
            yield from self.send(
                False, v9.write_response(Response(number, 0, "SUCCESS", response, 0), bytes(16))
            )
        yield from chain(self.send(True, b"", FIN | ACK), self.send(False, b"", FIN | ACK))


def iter_timestamps(step: float) -> Iterator[float]:
    return (START_TIME + tick * step for tick in count())


def iter_successful_calls(**filters: str) -> Iterator[yarnsniff.Call]:
    return (
        call
        for call in yarnsniff.read(generate_load(), show_secrets=True, **filters)
        if call.status == "SUCCESS"
    )


@cache_capture
def generate_load(path: Path) -> None:
    path.write_bytes(lzma.decompress((BENCHMARK_DIRECTORY / "cluster-load.pcap.xz").read_bytes()))


@cache_capture
def generate_tenfold_load(path: Path) -> None:
    write_pcap(path, repeat_capture(generate_load(), 10))


@cache_capture
def generate_load_shards(path: Path) -> None:
    """Write a directory with one file for each of the two shards of the load."""
    path.mkdir(exist_ok=True)
    for index in range(2):
        packets = (each for each in iter_packets(generate_load()) if get_shard_index(each.flow, 2) == index)
        write_pcap(path / f"{index}.pcap", ((packet.time, packet.data) for packet in packets))


@cache_capture
def generate_gzip(path: Path) -> None:
    path.write_bytes(gzip.compress(generate_load().read_bytes(), 6))


@cache_capture
def generate_pcapng(path: Path) -> None:
    subprocess.run(["editcap", "-F", "pcapng", generate_load(), path], check=True)


@cache_capture
def generate_mid_stream(path: Path) -> None:
    write_pcap(
        path, ((packet.time, packet.data) for packet in islice(iter_packets(generate_load()), 10_000, None))
    )


@cache_capture
def generate_wrapped(path: Path) -> None:
    write_pcap(path, repeat_capture(CAPTURES / "3.4.2-kerberos-integrity.pcap", 200), COOKED_V2)


@cache_capture
def generate_encrypted(path: Path) -> None:
    write_pcap(path, repeat_capture(CAPTURES / "3.4.2-kerberos-privacy.pcap", 200), COOKED_V2)


@cache_capture
def generate_unique_bodies(path: Path) -> None:
    """Write the first 12,000 calls of the load, with every integer in every body randomized."""
    generator, timestamps = random.Random(1), iter_timestamps(1e-4)

    def randomize_integers(value: object) -> object:
        if isinstance(value, dict):
            return {name: randomize_integers(item) for name, item in value.items()}
        if isinstance(value, list):
            return [randomize_integers(item) for item in value]
        return generator.randrange(1 << 20) if type(value) is int else value

    def randomize_call(call: yarnsniff.Call) -> tuple[yarnsniff.Call, bytes, bytes]:
        request, response = randomize_integers(call.request), randomize_integers(call.response)
        return call, call.request_type.from_dict(request), call.response_type.from_dict(response)

    calls = map(randomize_call, iter_successful_calls())
    write_pcap(
        path,
        chain.from_iterable(
            SyntheticConnection(number, timestamps).send_calls(islice(calls, 100)) for number in range(120)
        ),
    )


@cache_capture
def generate_large_responses(path: Path) -> None:
    """Write four getApplications responses of 20 MB each."""
    call = max(iter_successful_calls(method="getApplications"), key=lambda call: call.response_size)
    large_body, timestamps = (
        call.response_body * (20_000_000 // len(call.response_body)),
        iter_timestamps(1e-5),
    )
    connections = (
        SyntheticConnection(number, timestamps).send_calls([(call, call.request_body, large_body)])
        for number in range(4)
    )
    write_pcap(path, chain.from_iterable(connections))


@cache_capture
def generate_short_connections(path: Path) -> None:
    """Write 100,000 connections of one call each."""
    call, timestamps = next(iter_successful_calls(method="getClusterMetrics")), iter_timestamps(1e-4)
    exchange = [(call, call.request_body, call.response_body)]
    write_pcap(
        path,
        chain.from_iterable(
            SyntheticConnection(number, timestamps).send_calls(exchange) for number in range(100_000)
        ),
    )


@cache_capture
def generate_mostly_non_rpc(path: Path) -> None:
    """Write 1,000 packets of the load, each followed by 99 random ones on mid-stream connections."""
    generator, now = random.Random(1), [0.0]
    connections = [SyntheticConnection(number, iter(lambda: now[0], None), port=9866) for number in range(50)]

    def iter_frames() -> Frames:
        for packet in islice(iter_packets(generate_load()), 1000):
            now[0] = packet.time
            yield packet.time, packet.data
            for _ in range(99):
                yield from generator.choice(connections).send(
                    True, generator.randbytes(generator.choice([100, MAX_SEGMENT_SIZE]))
                )

    write_pcap(path, iter_frames())
