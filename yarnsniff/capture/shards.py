"""Assigns connections to shards, so that several processes can dissect one capture."""

from functools import cache

from yarnsniff.capture.segment import Batch, Flow

_GOLDEN_RATIO = (1 + 5**0.5) / 2  # its multiples modulo 1 are evenly spread


def get_shard_index(flow: Flow | None, shard_count: int) -> int:
    """Return the shard of both directions of a connection. What has no flow is in shard 0."""
    return _build_shard_table(shard_count)[flow[-1] + flow[-3]] if flow else 0


def split_batch(batch: Batch, shard_count: int) -> list[Batch]:
    """Return the part of `batch` in each shard. All parts keep its time and last packet number."""
    parts = [batch.copy_header() for _ in range(shard_count)]
    shard_table, segment_lists = _build_shard_table(shard_count), [part.segments for part in parts]
    for segment in batch.segments:
        flow = segment[0]
        segment_lists[shard_table[flow[-1] + flow[-3]]].append(segment)
    for packet in batch.packets:
        packet_flow = packet.flow
        parts[shard_table[packet_flow[-1] + packet_flow[-3]] if packet_flow else 0].packets.append(packet)
    return parts


@cache
def _build_shard_table(shard_count: int) -> list[int]:
    """Return the shard for each sum of the low bytes of two ports.

    The sum is hashed because Linux assigns even ephemeral ports first.
    """
    return [int((total & 0xFF) * _GOLDEN_RATIO % 1 * shard_count) for total in range(511)]
