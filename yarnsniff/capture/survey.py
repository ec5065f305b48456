"""One pass over several captures that finds their time spans, connections and shared packets."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from math import inf
from typing import Final, NamedTuple

from yarnsniff.capture.decapsulation import Decapsulator
from yarnsniff.capture.decoder import PacketDecoder
from yarnsniff.capture.inputs import InputFile
from yarnsniff.capture.segment import RST, CaptureCounters, Flow, Segment, reverse_flow
from yarnsniff.capture.source import PacketBlock
from yarnsniff.errors import YarnsniffError

MAX_SAMPLE_COUNT = 100_000  # over all files
MAX_FLOW_COUNT = 100_000
_MIN_FILE_SAMPLE_COUNT, _MAX_FILE_SAMPLE_COUNT = 16, 4096
_MAX_DEVIATION = 0.5  # seconds from the median; beyond it is a retransmission or a clock step

# Flow, sequence number and acknowledgement number. Segmentation offload and snap lengths leave these alone.
_PacketKey = tuple[Flow, int, int]
_FLOW: Final = 0  # indices into a Segment
_SEQUENCE: Final = 1
_FLAGS: Final = 3
_TIMESTAMP_OPTION = b"\x08\x0a"
_MAX_TCP_HEADER_SIZE = 60


class _Sample(NamedTuple):
    key: _PacketKey
    time: float
    tcp_timestamp: bytes  # TSval, which a retransmission does not repeat; empty without the option


class _Match(NamedTuple):
    flow: Flow
    difference: float  # between the two capture times
    has_tcp_timestamp: bool


@dataclass(slots=True)
class FileSummary:
    start_time: float = inf
    end_time: float = -inf
    segment_count: int = 0
    is_intact: bool = False  # neither truncated nor corrupt


class Overlap(NamedTuple):
    """The clock of file `file_index` is `seconds` ahead of the clock of file `other_index`."""

    file_index: int
    other_index: int
    seconds: float
    match_count: int
    flow_count: int
    is_bidirectional: bool
    has_tcp_timestamps: bool  # so the matches are the same packets, and not retransmissions
    max_deviation: float  # from `seconds`, if a clock may have drifted or was stepped; otherwise 0


class _BlockBuffer:
    """Retains the blocks of the current batch, to read the TCP options that a `Segment` omits."""

    def __init__(self) -> None:
        self._blocks: list[PacketBlock] = []
        self._first_numbers = [1]
        self._decapsulator = Decapsulator(Counter())

    def store_blocks(self, blocks: Iterable[PacketBlock]) -> Iterator[PacketBlock]:
        for block in blocks:
            self._blocks.append(block)
            self._first_numbers.append(self._first_numbers[-1] + len(block.records))
            yield block

    def clear(self) -> None:
        self._blocks, self._first_numbers = [], self._first_numbers[-1:]

    def create_sample(self, segment: Segment) -> _Sample:
        flow, sequence, ack_number, *_, packet_number = segment
        block_index = bisect_right(self._first_numbers, packet_number) - 1
        link_type, data, records = self._blocks[block_index]
        time, start, end, length = records[packet_number - self._first_numbers[block_index]]
        tcp_timestamp = b""
        if location := self._decapsulator.find_tcp(link_type, data, start, end, length, time):
            *_, buffer, payload_offset, captured_end, _ = location
            # The header starts with the ports and the sequence number; its options follow 12 bytes later.
            header = buffer[max(payload_offset - _MAX_TCP_HEADER_SIZE, 0) : min(payload_offset, captured_end)]
            options = header.partition(flow[-4:] + sequence.to_bytes(4))[2][12:]
            tcp_timestamp = options.partition(_TIMESTAMP_OPTION)[2][:4]
        return _Sample((flow, sequence, ack_number), time, tcp_timestamp if len(tcp_timestamp) == 4 else b"")


class _Sampler:
    """Keeps evenly spaced segments and the first segment of each flow, at most `capacity` of each."""

    def __init__(self, capacity: int) -> None:
        self._capacity, self._stride, self._segment_count = capacity, 1, 0
        self._spaced: list[_Sample] = []
        self._first_by_flow: dict[Flow, _Sample] = {}

    def add_segments(
        self, segments: list[Segment], first_by_flow: dict[Flow, Segment], blocks: _BlockBuffer
    ) -> None:
        while (self._segment_count + len(segments)) // self._stride > self._capacity:
            # An odd stride does not lock on to one direction of alternating requests and responses.
            self._spaced, self._stride = self._spaced[::3], self._stride * 3
        self._spaced += map(
            blocks.create_sample, segments[-self._segment_count % self._stride :: self._stride]
        )
        self._segment_count += len(segments)
        new_flows = (flow for flow in reversed(first_by_flow) if flow not in self._first_by_flow)
        for flow in islice(new_flows, self._capacity - len(self._first_by_flow)):
            self._first_by_flow[flow] = blocks.create_sample(first_by_flow[flow])

    def get_samples(self) -> list[_Sample]:
        return [*self._first_by_flow.values(), *self._spaced]


class Survey:
    """Looks up every segment of each file in the samples of all smaller files.

    A small capture is thus found inside a large one, whose own samples would be too sparse.
    """

    def __init__(self, files: list[InputFile]) -> None:
        self.summaries = [FileSummary() for _ in files]
        self.overlaps: list[Overlap] = []
        self.file_masks: dict[Flow, int] = {}  # bit i is set if file i contains the flow
        self._samples: dict[_PacketKey, tuple[int, _Sample]] = {}
        self._sequence_numbers: set[int] = set()  # of the samples, as a fast prefilter
        capacity = min(MAX_SAMPLE_COUNT // (2 * len(files)), _MAX_FILE_SAMPLE_COUNT)
        for index in sorted(range(len(files)), key=lambda index: files[index].size or 0):
            if files[index].size:
                self._scan_file(index, files[index], _Sampler(max(capacity, _MIN_FILE_SAMPLE_COUNT)))

    def _scan_file(self, index: int, file: InputFile, sampler: _Sampler) -> None:
        summary, sequence_numbers = self.summaries[index], self._sequence_numbers
        matches, blocks = defaultdict[int, dict[_PacketKey, _Match]](dict), _BlockBuffer()
        for batch in PacketDecoder(CaptureCounters()).iter_batches(
            blocks.store_blocks(_iter_blocks(file, summary))
        ):
            # Resets are excluded: those of different connection attempts can be identical.
            segments = [segment for segment in batch.segments if not segment[_FLAGS] & RST]
            summary.segment_count += len(segments)
            for segment in [segment for segment in segments if segment[_SEQUENCE] in sequence_numbers]:
                if segment[:3] in self._samples:
                    other_index, other = self._samples[segment[:3]]
                    key, time, tcp_timestamp = blocks.create_sample(segment)
                    is_comparable = bool(tcp_timestamp and other.tcp_timestamp)
                    if not is_comparable or tcp_timestamp == other.tcp_timestamp:
                        matches[other_index].setdefault(key, _Match(key[0], time - other.time, is_comparable))
            first_by_flow = {segment[_FLOW]: segment for segment in reversed(segments)}
            sampler.add_segments(segments, first_by_flow, blocks)
            blocks.clear()
            for flow in first_by_flow:
                self._record_flow(flow, index)
        for other_index, by_key in matches.items():
            self.overlaps.append(_estimate_overlap(index, other_index, list(by_key.values())))
        for sample in sampler.get_samples():
            self._samples.setdefault(sample.key, (index, sample))
            sequence_numbers.add(sample.key[1])

    def _record_flow(self, flow: Flow, index: int) -> None:
        if flow in self.file_masks or len(self.file_masks) < MAX_FLOW_COUNT:
            self.file_masks[flow] = self.file_masks.get(flow, 0) | 1 << index


def _iter_blocks(file: InputFile, summary: FileSummary) -> Iterator[PacketBlock]:
    counters = CaptureCounters()
    try:
        for block in file.iter_packet_blocks(counters):
            if block.records:
                summary.start_time = min(summary.start_time, block.records[0][0])
                summary.end_time = block.records[-1][0]
                yield block
    except YarnsniffError:
        return  # the main pass reports it
    summary.is_intact = not counters.problems


def _estimate_overlap(index: int, other_index: int, matches: list[_Match]) -> Overlap:
    """Average the median differences of the two directions, which cancels the network latency as in NTP."""
    center = compute_median(match.difference for match in matches)
    inliers = [match for match in matches if abs(match.difference - center) <= _MAX_DEVIATION]
    by_flow = defaultdict[Flow, list[float]](list)
    for flow, difference, _ in inliers:
        by_flow[flow].append(difference)
    medians = {flow: compute_median(differences) for flow, differences in by_flow.items()}
    midpoints = [
        (medians[flow] + medians[reverse_flow(flow)]) / 2 for flow in medians if reverse_flow(flow) in medians
    ]
    return Overlap(
        index,
        other_index,
        compute_median(midpoints or [center]),
        len(inliers),
        len(by_flow),
        bool(midpoints),
        all(match.has_tcp_timestamp for match in inliers),
        max(abs(match.difference - center) for match in matches) if len(inliers) < len(matches) else 0.0,
    )


def compute_median(values: Iterable[float]) -> float:
    """Return the low median. Importing `statistics` would slow down the start of every command."""
    ordered = sorted(values)
    return ordered[(len(ordered) - 1) // 2]
