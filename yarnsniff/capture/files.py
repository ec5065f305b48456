"""Reads capture files, directories and pipes as one stream of packets."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import chain

from yarnsniff.capture.decoder import PacketDecoder
from yarnsniff.capture.inputs import (
    SKIPPED_FILE_PROBLEM,
    CaptureInput,
    InputFile,
    NotACaptureError,
    resolve_input_files,
)
from yarnsniff.capture.link_types import describe_unsupported_link_type, is_supported_link_type
from yarnsniff.capture.merge import merge_captures
from yarnsniff.capture.plan import ReadPlan, create_plan
from yarnsniff.capture.segment import Batch, CaptureCounters
from yarnsniff.capture.source import IDLE_BLOCK, PacketBlock
from yarnsniff.errors import YarnsniffError

_PEEK_SIZE = 4096


class CaptureFiles:
    """Iterates over batches of the TCP segments in `inputs`, in timestamp order.

    `split_batches` yields partial batches too, which is faster for a consumer that is done with each at once.
    """

    def __init__(
        self,
        inputs: Iterable[CaptureInput | InputFile],
        keep_packets: bool = False,
        display_filter: str | None = None,
        split_batches: bool = False,
    ) -> None:
        input_files = resolve_input_files(inputs)
        plan: ReadPlan = input_files.plan or create_plan(input_files)
        input_files.plan, self._files, self.coverage = plan, plan.files, plan.coverage
        self._keep_packets, self._display_filter = keep_packets, display_filter
        self._split_batches, self._clock_error = split_batches, plan.clock_error
        sizes = [file.size for file in self._files if file.size is not None]
        self.counters = CaptureCounters(bytes_total=sum(sizes) if len(sizes) == len(self._files) else None)
        self.counters.problems += input_files.problems + plan.problems
        self.counters.clock_offsets = plan.clock_offsets
        if display_filter:
            from yarnsniff.capture.wireshark import validate_display_filter

            validate_display_filter(display_filter)

    def __iter__(self) -> Iterator[Batch]:
        decoder = PacketDecoder(self.counters, self._keep_packets)
        for batch in decoder.iter_batches(self._iter_merged_blocks(), self._split_batches):
            batch.clock_error = self._clock_error
            yield batch

    def _iter_merged_blocks(self) -> Iterator[PacketBlock]:
        """Yield the packets of all files. Raise YarnsniffError if none has a supported link type."""
        is_single_file = len(self._files) == 1
        link_types = set()
        for block in (
            self._iter_file_blocks(self._files[0])
            if is_single_file
            else merge_captures(self._iter_captures())
        ):
            if block is not IDLE_BLOCK:
                link_types.add(block.link_type)
            yield block
        if link_types and not any(map(is_supported_link_type, link_types)):
            raise YarnsniffError(
                f"{self._files[0].name}: " * is_single_file + describe_unsupported_link_type(min(link_types))
            )

    def _iter_file_blocks(self, file: InputFile) -> Iterator[PacketBlock]:
        return file.iter_packet_blocks(self.counters, self._display_filter)

    def _iter_captures(self) -> Iterator[tuple[float, Iterator[PacketBlock]]]:
        """Yield the first timestamp and the blocks of each file, skipping directory entries that are not
        captures.
        """
        format_errors = []
        for file in self._files:
            try:
                yield self._peek_capture(file)
            except NotACaptureError as error:
                # Rotation leaves an empty file until its first packets are flushed.
                if not file.is_directory_entry and file.size != 0:
                    raise
                format_errors.append(error)
                self.counters.problems[SKIPPED_FILE_PROBLEM] += 1
                self.counters.bytes_read += file.size or 0
        if format_errors and len(format_errors) == len(self._files):
            raise YarnsniffError(f"none of the files is a capture ({format_errors[0]})")

    def _peek_capture(self, file: InputFile) -> tuple[float, Iterator[PacketBlock]]:
        """Return the first timestamp of `file` and its blocks. A regular file stays closed until they are
        read.
        """
        blocks = self._iter_file_blocks(file)
        if file.size is None:
            first_block = _get_first_block(blocks)
            blocks = chain([first_block], blocks)
        else:
            with closing(file.iter_packet_blocks(CaptureCounters(), chunk_size=_PEEK_SIZE)) as peeked_blocks:
                first_block = _get_first_block(peeked_blocks)
        return (first_block.records[0][0] if first_block.records else 0.0), blocks


def _get_first_block(blocks: Iterator[PacketBlock]) -> PacketBlock:
    return next((block for block in blocks if block.records), IDLE_BLOCK)
