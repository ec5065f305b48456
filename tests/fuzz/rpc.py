"""Fuzzes RPC of any dialect, from frames to the output of the commands.

An input (a transcript) is a byte of options followed by sends. A send is SEPARATOR, a connection number,
flags and a payload.
"""

import json
from contextlib import suppress
from functools import cache

import orjson

from tests.dissect.traffic import SyntheticConnection, dissect
from tests.fuzz import mutators
from tests.support import CAPTURES
from yarnsniff.analyze.diagnosis import Diagnosis
from yarnsniff.analyze.field_sizes import FieldSizeProfiler
from yarnsniff.analyze.stats import GROUPINGS, CallStatistics
from yarnsniff.capture import CaptureFiles
from yarnsniff.capture.segment import ACK, FIN, RST
from yarnsniff.cli.formatters import stats_tables
from yarnsniff.cli.formatters.call_list import CallFormatter
from yarnsniff.cli.formatters.findings import render_finding
from yarnsniff.dissect import Call, CallReader, Dissector
from yarnsniff.errors import YarnsniffError
from yarnsniff.replay.session import file_format
from yarnsniff.replay.session.extraction import extract_all

SEPARATOR = b"\n-turn-"
ON_MESSAGE, SHOW_SECRETS, DECRYPT, HAS_SYN, ANALYZE = 1, 2, 4, 8, 16  # options
FROM_CLIENT, LOST, TRUNCATE, PAUSE, FINISH, RESET = 1, 2, 4, 8, 16, 32  # flags
SEED_SIZE = 4096
START = 1_700_000_000.0


def encode_transcript(options, sends):
    return bytes([options]) + b"".join(SEPARATOR + bytes(send[:2]) + send[2] for send in sends)


def parse_transcript(data):
    return [(send[0], send[1], send[2:]) for send in data.split(SEPARATOR)[1:] if len(send) > 1]


def run(data, keytabs=()):
    options = int.from_bytes(data[:1], "big")
    dissector = Dissector(
        show_secrets=bool(options & SHOW_SECRETS),
        decrypt=bool(options & DECRYPT),
        keytabs=keytabs,
        on_message=[].append if options & ON_MESSAGE else None,
    )
    results = dissect(_build_segments(parse_transcript(data), options & HAS_SYN), 4, dissector)
    check_output(results)
    if options & ANALYZE:
        _analyze(results)
    return results


def _build_segments(sends, opened):
    wires, segments, time = {}, [], START
    for number, flags, payload in sends:
        if number not in wires:
            wires[number] = SyntheticConnection(40000 + number, time=time, has_handshake=opened)
            segments += wires[number].segments
        wire = wires[number]
        wire.time = time
        control = ACK | (FIN if flags & FINISH else 0) | (RST if flags & RESET else 0)
        segment = wire.send(bool(flags & FROM_CLIENT), payload, control, 700 if flags & PAUSE else 0.01)
        time, captured_size = wire.time, len(payload) // 2 if flags & TRUNCATE else len(payload)
        if not flags & LOST and (payload or control != ACK):
            segments.append(
                segment._replace(payload=payload[:captured_size], truncated_size=len(payload) - captured_size)
            )
    return segments


def check_output(results):
    """Assert that the text output has no control characters, and that each JSON line parses."""
    for text in CallFormatter(verbose=True).render(results):
        assert not set(text) & {*range(10), *range(11, 32), 127}, text
    for line in filter(None, CallFormatter(as_json=True).render(results)):
        assert line.count(b"\n") == 1
        assert isinstance(orjson.loads(line), dict)


def _analyze(results):
    statistics, sizes, diagnosis = CallStatistics(list(GROUPINGS)), FieldSizeProfiler(), Diagnosis()
    for consumer in (statistics, sizes, diagnosis):
        consumer.feed(results)
    diagnosis.finish()
    orjson.dumps([*statistics.to_records(), *sizes.iter_records()])
    "".join(
        [
            *stats_tables.format_statistics(statistics),
            *stats_tables.format_field_sizes(sizes.compute_breakdowns()),
        ]
    ).encode()
    for finding in diagnosis.get_findings():
        render_finding(finding)
        json.loads(render_finding(finding, as_json=True))
    with suppress(YarnsniffError):
        for session in extract_all(result for result in results if isinstance(result, Call)):
            file_format.dumps(session)


def mutate(data, random, mutate_bytes):
    sends = parse_transcript(data)
    if not sends:
        return mutate_bytes(data)
    index = random.randrange(len(sends))
    number, flags, payload = sends[index]
    if random.random() < 0.9:
        sends[index] = number, flags, mutators.mutate_frame(payload, random, mutate_bytes)
    else:
        offset = random.randint(0, len(payload))
        split = [
            (number, flags, payload[:offset]),
            (number, flags ^ 1 << random.randrange(7), payload[offset:]),
        ]
        sends[index : index + 1] = random.choice([[], split, [sends[index], random.choice(sends)]])
    return encode_transcript(data[0], sends)


@cache
def read_messages(path):
    """Return the messages of the capture `path`, excluding those inside wrapped tokens."""
    messages = []
    list(CallReader(CaptureFiles([path]), Dissector(on_message=messages.append)))
    return [message for message in messages if not message.is_wrapped]


def read_connections(path):
    connections = {}
    for message in read_messages(path):
        connections.setdefault(message.connection, []).append(message)
    return list(connections.values())


def iter_seeds(captures, dialects):
    """Yield distinct transcripts of single calls, connection starts and groups of consecutive messages."""
    seen = set()
    for path in captures:
        messages = [message for message in read_messages(path) if message.connection.dialect in dialects]
        starts = [
            next(_iter_message_groups(group))
            for group in read_connections(path)
            if group[0].connection.dialect in dialects
        ]
        calls = {}
        for message in messages:
            if message.call:
                calls.setdefault(message.call, []).append(message)
        for group in [*calls.values(), *starts, *_iter_message_groups(messages)]:
            message_kinds = frozenset(
                (message.call.method, message.call.exception) if message.call else type(message.event)
                for message in group
            )
            size = sum(len(message.frame) for message in group)
            if (key := (message_kinds, min(size, SEED_SIZE) // 100)) not in seen:
                seen.add(key)
                yield build_seed(group, ANALYZE | len(seen) % HAS_SYN | HAS_SYN * (group in starts))


def build_seed(messages, options):
    sends = [
        (message.connection.flow[-3], FROM_CLIENT * message.from_client, message.frame)
        for message in messages
    ]
    return encode_transcript(options, sends)


def _iter_message_groups(messages):
    group, size = [], 0
    for message in messages:
        group.append(message)
        size += len(message.frame)
        if size > SEED_SIZE and not message.from_client:
            yield group
            group, size = [], 0
    if group:
        yield group


def list_captures():
    """Return the paths of the bundled captures, smallest first."""
    return sorted(CAPTURES.rglob("*.pcap*"), key=lambda path: (path.stat().st_size, path))
