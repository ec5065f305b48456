"""A parser of keytab files, as MIT, Heimdal, Java and Active Directory's ktpass write them.

scapy's parser fails on the holes that `kadmin ktremove` leaves, and takes half a second to import.
"""

from dataclasses import dataclass, field

from yarnsniff.schema.byte_reader import ByteReader, IncompleteDataError

MAGIC = b"\x05\x02"


@dataclass(frozen=True)
class KeytabEntry:
    principal: str
    version: int
    enctype: int
    key: bytes = field(repr=False)


def parse_keytab(data: bytes) -> list[KeytabEntry]:
    """Return the entries of `data`, which starts with MAGIC. Raise EOFError if an entry is truncated."""
    reader, entries = ByteReader(data, len(MAGIC)), []
    try:
        while reader.remaining_bytes > 0 and (size := reader.read_int()):
            record = reader.read_bytes(abs(size))
            if size > 0:  # a negative size marks a removed entry
                entries.append(_parse_entry(ByteReader(record)))
    except IncompleteDataError:
        raise EOFError from None
    return entries


def _parse_entry(record: ByteReader) -> KeytabEntry:
    realm, *components = (record.read_utf() for _ in range(record.read_unsigned(2) + 1))
    record.read_bytes(8)  # name type and timestamp
    short_version, enctype = record.read_unsigned(1), record.read_unsigned(2)
    key = record.read_bytes(record.read_unsigned(2))
    version = int.from_bytes(record.read_available(4), "big") or short_version  # the 32-bit one is optional
    return KeytabEntry(f"{'/'.join(components)}@{realm}", version, enctype, key)
