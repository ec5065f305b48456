"""Decides how the inputs are read: which captures they contain, and each one's clock correction."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from math import inf

from yarnsniff.capture.clocks import COMPRESSION_SUFFIX, MAX_ROTATION_OVERLAP, RotatedSet, find_rotated_sets
from yarnsniff.capture.containers import Unpacker, is_container
from yarnsniff.capture.formats import MAGIC_SIZE, SECTION_HEADER_BLOCK
from yarnsniff.capture.inputs import InputFile, InputFiles
from yarnsniff.capture.segment import ClockOffset, format_source_address, reverse_flow
from yarnsniff.capture.survey import FileSummary, Survey

_MIN_BACKGROUND_SIZE = 1 << 20  # bytes; a smaller file is scanned faster than a process starts
_MAX_COVERAGE_GAP = 300.0  # seconds; after a longer gap between two files, capturing had stopped

# The names that tcpdump -C, dumpcap -b and the recorder's ring give to files.
_SERIAL_NAME = re.compile(r"(.*\.pcap)(\d*)|(.*)_(\d{5})_\d{14}\.pcap(?:ng)?|(.*/)(\d{12})\.pcapng")


@dataclass(frozen=True)
class Coverage:
    """Until when each connection was within view of a capture. By default, always."""

    end_times: dict[tuple[str, str], float] = field(default_factory=dict)  # by client and server
    default_end_time: float = inf

    def get_end_time(self, client: str, server: str) -> float:
        return self.end_times.get((client, server), self.default_end_time)


@dataclass(frozen=True)
class ReadPlan:
    files: list[InputFile]
    problems: Counter[str] = field(default_factory=Counter)
    clock_offsets: list[ClockOffset] = field(default_factory=list)
    coverage: Coverage = Coverage()
    clock_error: float = 0.0  # seconds by which the corrected clocks still disagree at some time


def create_plan(inputs: list[InputFile]) -> ReadPlan:
    """Unpack `inputs` and align their clocks. A single capture or numbered set is not decoded for this."""
    if _is_one_numbered_set(inputs):
        return ReadPlan(list(inputs))
    problems, files = Counter[str](), []
    unpacker = Unpacker(problems)
    for file in inputs:
        file = unpacker.copy_stream(file, always=len(inputs) > 1)
        files += [file] if file.size is None else unpacker.unpack_file(file)
    if len(files) < 2 or _is_one_numbered_set(files):
        return ReadPlan(files, problems)

    survey = Survey(files)
    rotated_sets = find_rotated_sets([file.name for file in files], survey)
    labels = [f"{file.name} at byte {file.start}" if file.start else file.name for file in files]
    clock_offsets = []
    for indexes, offset, reference_index in rotated_sets:
        if offset:
            set_labels = tuple(labels[index] for index in indexes)
            clock_offsets.append(ClockOffset(set_labels, labels[reference_index], offset))
            for index in indexes:
                files[index] = replace(files[index], time_shift=-offset)
    coverage = _compute_coverage(survey, rotated_sets)
    clock_error = max((overlap.max_deviation for overlap in survey.overlaps), default=0.0)
    return ReadPlan(_join_sections(files, survey.summaries), problems, clock_offsets, coverage, clock_error)


@contextmanager
def plan_in_background(inputs: InputFiles) -> Iterator[None]:
    """Scan a single file in a child process while the block runs, and set its plan if it is one capture."""
    if len(inputs) != 1 or (inputs[0].size or 0) < _MIN_BACKGROUND_SIZE or not hasattr(os, "fork"):
        yield
        return
    if not (pid := os.fork()):
        try:
            os._exit(is_container(inputs[0]))
        finally:
            os._exit(1)  # `create_plan` repeats the scan, and reports the error
    yield
    if os.waitpid(pid, 0)[1] == 0:
        inputs.plan = ReadPlan(list(inputs))


def _is_one_numbered_set(files: list[InputFile]) -> bool:
    prefixes, serial_numbers = set(), set()
    for file in files:
        if not (match := _SERIAL_NAME.fullmatch(COMPRESSION_SUFFIX.sub("", file.name))):
            return False
        prefix, serial_number = (group for group in match.groups() if group is not None)
        prefixes.add(prefix)
        serial_numbers.add(serial_number)
    return len(prefixes) == 1 and len(serial_numbers) == len(files) > 1


def _compute_coverage(survey: Survey, rotated_sets: list[RotatedSet]) -> Coverage:
    """A connection is covered until the end of the last rotated set that contains any of its packets."""
    masks_by_end_time: dict[float, int] = {}
    for indexes, offset, _ in rotated_sets:
        end_time = next_start_time = inf
        for index in reversed(indexes):
            summary = survey.summaries[index]
            if next_start_time - summary.end_time > _MAX_COVERAGE_GAP:
                end_time = summary.end_time - offset
            next_start_time = summary.start_time
            masks_by_end_time[end_time] = masks_by_end_time.get(end_time, 0) | 1 << index
    if len(masks_by_end_time) < 2:
        return Coverage()
    latest_first = sorted(masks_by_end_time.items(), reverse=True)
    end_times = {
        (format_source_address(flow), format_source_address(reverse_flow(flow))): next(
            (time for time, mask in latest_first if mask & file_mask), -inf
        )
        for flow, file_mask in survey.file_masks.items()
    }
    return Coverage(end_times, min(masks_by_end_time))


def _join_sections(files: list[InputFile], summaries: list[FileSummary]) -> list[InputFile]:
    """Rejoin the pcapng sections of a file that are in time order, so that -Y sees the file as one."""
    joined: list[InputFile] = []
    end_time = -inf
    for file, summary in zip(files, summaries, strict=True):
        if (
            file.start
            and joined[-1].time_shift == file.time_shift
            and summary.start_time > end_time - MAX_ROTATION_OVERLAP
            and _is_pcapng(file)
            and _is_pcapng(joined[-1])
        ):
            joined[-1] = replace(joined[-1], size=file.start + (file.size or 0) - joined[-1].start)
            end_time = max(end_time, summary.end_time)
        else:
            joined.append(file)
            end_time = summary.end_time
        if not summary.is_intact:
            end_time = inf
    return joined


def _is_pcapng(file: InputFile) -> bool:
    with file.open_stored() as stream:
        return int.from_bytes(stream.read(MAGIC_SIZE)) == SECTION_HEADER_BLOCK
