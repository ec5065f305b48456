"""Groups captures into rotated sets, and derives each set's clock offset from shared packets."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from yarnsniff.capture.survey import FileSummary, Overlap, Survey, compute_median

MIN_OFFSET = 0.0005  # seconds; a smaller difference is within the error of the estimate
MAX_ROTATION_OVERLAP = 0.01  # seconds; packets from several queues are not strictly in time order
_MAX_ROTATION_GAP = 60.0  # seconds, between files whose names do not show that they are one set
_MAX_SET_SPREAD = 0.05  # seconds; when the estimates differ by more, the clock has drifted or was stepped
_MAX_RETRANSMISSION_TIMEOUT = 120.0
_MAX_DUPLICATE_DELAY = 0.5  # seconds by which the network may delay a duplicate of a packet
_CONCLUSIVE_MATCH_COUNT = 8

COMPRESSION_SUFFIX = re.compile(r"\.(gz|bz2|xz|zst)$")
# A serial number or a timestamp. Digits that follow a letter, as in nm1.pcap, belong to a host name.
_ROTATION_NUMBER = re.compile(r"(?:(?<![A-Za-z\d])|(?<=cap)|(?<=capng))\d+(?:T\d+)?")


class RotatedSet(NamedTuple):
    indexes: list[int]  # in time order
    offset: float  # seconds by which the set's clock is ahead of the clock of file `reference_index`
    reference_index: int


class _OffsetForest:
    """A union-find structure that also holds each file's clock offset from the root of its tree."""

    def __init__(self, file_count: int) -> None:
        self.roots = list(range(file_count))
        self.offsets = [0.0] * file_count
        self._members = [[index] for index in range(file_count)]

    def link_files(self, index: int, other_index: int, seconds: float) -> None:
        """Record that `index` is `seconds` ahead of `other_index`, unless they are already linked."""
        root, other_root = self.roots[index], self.roots[other_index]
        if root == other_root:
            return
        change = self.offsets[other_index] + seconds - self.offsets[index]
        if len(self._members[root]) > len(self._members[other_root]):
            root, other_root, change = other_root, root, -change
        for member in self._members[root]:
            self.roots[member] = other_root
            self.offsets[member] += change
        self._members[other_root] += self._members[root]
        self._members[root] = []


def find_rotated_sets(names: list[str], survey: Survey) -> list[RotatedSet]:
    """Return the sets of files that share a clock. The largest of the linked sets is their reference."""
    summaries = survey.summaries
    clocks = _OffsetForest(len(names))
    for overlap in sorted(survey.overlaps, key=lambda overlap: -overlap.match_count):
        if _is_shared_traffic(overlap, names, summaries):
            clocks.link_files(overlap.file_index, overlap.other_index, overlap.seconds)

    # A file that shares no packet with another host takes the offset of its neighbour in the rotation.
    successors: dict[int, int] = {}
    has_predecessor = set[int]()
    for previous, index in _iter_consecutive_files(names, summaries):
        if previous not in successors and index not in has_predecessor:
            clocks.link_files(index, previous, 0.0)
            if abs(clocks.offsets[index] - clocks.offsets[previous]) <= _MAX_SET_SPREAD:
                successors[previous] = index
                has_predecessor.add(index)

    groups_by_root = defaultdict[int, list[list[int]]](list)
    for index, summary in enumerate(summaries):
        if index not in has_predecessor and summary.start_time <= summary.end_time:
            groups_by_root[clocks.roots[index]] += _follow_rotation(index, successors, clocks.offsets)

    rotated_sets = []
    for groups in groups_by_root.values():
        reference = max(groups, key=lambda group: sum(summaries[index].segment_count for index in group))
        reference_offset = compute_median(clocks.offsets[index] for index in reference)
        for group in groups:
            offset = round(compute_median(clocks.offsets[index] for index in group) - reference_offset, 6)
            rotated_sets.append(RotatedSet(group, offset if abs(offset) >= MIN_OFFSET else 0.0, reference[0]))
    return rotated_sets


def _follow_rotation(index: int, successors: dict[int, int], offsets: list[float]) -> list[list[int]]:
    """Return the files from `index` on, in a new group wherever the offset has drifted too far."""
    groups = [[index]]
    while index in successors:
        index = successors[index]
        if abs(offsets[index] - offsets[groups[-1][0]]) > _MAX_SET_SPREAD:
            groups.append([])
        groups[-1].append(index)
    return groups


def _is_shared_traffic(overlap: Overlap, names: list[str], summaries: list[FileSummary]) -> bool:
    """Return False if retransmitted or duplicated packets can explain the matches."""
    first, second = summaries[overlap.file_index], summaries[overlap.other_index]
    first_stem, second_stem = (
        _get_name_stem(names[index]) for index in (overlap.file_index, overlap.other_index)
    )
    gap = max(first.start_time, second.start_time) - min(first.end_time, second.end_time)
    is_adjacent = -MAX_ROTATION_OVERLAP <= gap <= _MAX_RETRANSMISSION_TIMEOUT
    may_be_rotation = is_adjacent and first_stem[0] == second_stem[0]
    if overlap.has_tcp_timestamps and (not may_be_rotation or abs(overlap.seconds) > _MAX_DUPLICATE_DELAY):
        return True
    if overlap.has_tcp_timestamps or not is_adjacent:
        min_match_count = 3 if overlap.is_bidirectional and not may_be_rotation else _CONCLUSIVE_MATCH_COUNT
    elif overlap.is_bidirectional or (overlap.flow_count > 1 and first_stem != second_stem):
        min_match_count = _CONCLUSIVE_MATCH_COUNT
    else:
        return False
    return overlap.match_count >= max(min(min_match_count, first.segment_count, second.segment_count), 3)


def _get_name_stem(name: str) -> tuple[str, str]:
    directory, base_name = posixpath.split(name)
    return directory, _ROTATION_NUMBER.sub("", COMPRESSION_SUFFIX.sub("", base_name))


def _iter_consecutive_files(names: list[str], summaries: list[FileSummary]) -> Iterator[tuple[int, int]]:
    """Yield the pairs of files of which the second may continue the first, the most probable first."""
    indexes = [index for index, summary in enumerate(summaries) if summary.start_time <= summary.end_time]
    indexes.sort(key=lambda index: (summaries[index].start_time, summaries[index].end_time))
    for get_key, max_gap in ((_get_name_stem, float("inf")), (posixpath.dirname, _MAX_ROTATION_GAP)):
        latest: dict[object, int] = {}
        for index in indexes:
            key = get_key(names[index])
            if key in latest:
                gap = summaries[index].start_time - summaries[latest[key]].end_time
                if -MAX_ROTATION_OVERLAP <= gap <= max_gap:
                    yield latest[key], index
            latest[key] = index
