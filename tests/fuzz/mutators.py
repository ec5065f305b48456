"""Structure-aware mutators. They keep the enclosing lengths and brackets valid, to reach nested values.

Each takes the data, a random generator and `mutate_bytes`, the fuzzer's unstructured mutator.
"""

import json

from yarnsniff.schema.encoding import (
    LENGTH_DELIMITED,
    VARINT,
    BodyError,
    encode_varint,
    read_fields,
    read_varint,
)
from yarnsniff.wire.varint import add_length_prefix

BOUNDARY_VALUES = [0, 1, 2, 127, 2**31 - 1, 2**31, 2**32 - 1, 2**63 - 1, 2**63, 2**64 - 2**31, 2**64 - 1]
UNUSUAL_JSON_VALUES = [
    None,
    True,
    -1,
    0.5,
    1e308,
    10**30,
    float("nan"),
    "",
    "\ud800",
    "²",
    [],
    [None],
    [[]],
    {},
    *BOUNDARY_VALUES,
]


def mutate_protobuf(data, random, mutate_bytes):
    try:
        fields = [
            (number << 3 | wire_type, encode_varint(value) if wire_type == VARINT else value)
            for number, wire_type, value in read_fields(data)
        ]
    except BodyError:
        fields = []
    if not fields or random.random() < 0.05:
        return mutate_bytes(data)
    (index,) = random.choices(range(len(fields)), [(len(value) + 1) ** 0.5 for _, value in fields])
    key, value = fields[index]
    renumbered = (random.randrange(1, 24) << 3 | key & 7, value)
    if random.random() < 0.2:
        fields[index : index + 1] = random.choice([[], [], [(key, value)] * 2, [renumbered]])
    elif key & 7 == VARINT:
        fields[index] = key, encode_varint(random.choice([*BOUNDARY_VALUES, *range(16)]))
    elif key & 7 == LENGTH_DELIMITED:
        fields[index] = key, mutate_protobuf(value, random, mutate_bytes) if random.random() < 0.9 else b""
    else:
        fields[index] = key, bytes(random.choices(b"\0\x7f\x80\xff", k=len(value)))
    return b"".join(
        encode_varint(key) + (add_length_prefix(item) if key & 7 == LENGTH_DELIMITED else item)
        for key, item in fields
    )


def mutate_frame(data, random, mutate_bytes):
    """Mutate the content after a 32-bit length, as delimited protobuf messages if it parses as such."""
    if int.from_bytes(data[:4], "big") != len(data) - 4:
        return mutate_bytes(data)
    parts, offset = [], 4
    try:
        while offset < len(data):
            size, start = read_varint(data, offset)
            parts.append(data[start : (offset := start + size)])
    except BodyError:
        offset = None
    if offset == len(data) and parts:
        index = random.choice([-1, random.randrange(len(parts))])
        parts[index] = mutate_protobuf(parts[index], random, mutate_bytes)
        content = b"".join(map(add_length_prefix, parts))
    else:
        content = mutate_bytes(data[4:])
    return len(content).to_bytes(4, "big") + content


def mutate_json_lines(data, random, mutate_bytes):
    lines = data.split(b"\n")
    index = random.randrange(len(lines))
    try:
        lines[index] = json.dumps(_mutate_json_value(json.loads(lines[index]), random, mutate_bytes)).encode()
    except ValueError, RecursionError:
        return mutate_bytes(data)
    return b"\n".join(lines)


def _mutate_json_value(value, random, mutate_bytes):
    if isinstance(value, str) and random.random() < 0.6:
        return mutate_bytes(value.encode(errors="replace")).decode("latin-1")
    if not (value and isinstance(value, dict | list)) or random.random() < 0.1:
        return random.choice([*UNUSUAL_JSON_VALUES, [value], [value, value]])
    key = random.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if random.random() < 0.1:
        del value[key]
    else:
        value[key] = _mutate_json_value(value[key], random, mutate_bytes)
    return value
