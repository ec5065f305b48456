"""Field numbers that Hadoop reassigned within RPC version 9. The encoded value identifies the meaning."""

from collections.abc import Callable
from typing import Any, NamedTuple

from google.protobuf.descriptor import Descriptor

from yarnsniff.schema.encoding import LENGTH_DELIMITED, VARINT, read_field, read_fields


class ReusedField(NamedTuple):
    """The former definition of a field number. `matches(wire_type, value)` recognises its values."""

    number: int
    name: str
    message_type_name: str | None  # the type of a repeated message field; None for a single bool
    matches: Callable[[int, Any], bool]

    def split(self, data: bytes) -> tuple[bytes, list[Any]]:
        """Return the message `data` without this field, and the field's values."""
        other_fields, values, offset = [], [], 0
        while offset < len(data):
            number, wire_type, value, end = read_field(data, offset, 0)
            if number == self.number and self.matches(wire_type, value):
                values.append(value)
            else:
                other_fields.append(data[offset:end])
            offset = end
        return b"".join(other_fields), values


def _has_exit_status(wire_type: int, value: Any) -> bool:
    """Return True if field 4 of `value` is a varint. In the later type, that field is a priority message."""
    return wire_type == LENGTH_DELIMITED and any(field[:2] == (4, VARINT) for field in read_fields(value))


_REUSED_FIELDS = {
    # 2.3 and 2.4
    "hadoop.yarn.RegisterNodeManagerRequestProto": ReusedField(
        6, "containerStatuses", "hadoop.yarn.ContainerStatusProto", _has_exit_status
    ),
    # 2.8
    "hadoop.yarn.QueueInfoProto": ReusedField(
        12, "intraQueuePreemptionDisabled", None, lambda wire_type, _: wire_type == VARINT
    ),
}


def get_reused_field(message: Descriptor) -> ReusedField | None:
    """Return the former field of `message`, or None if it has none or the schema declares that field."""
    reused_field = _REUSED_FIELDS.get(message.full_name)
    current_field = reused_field and message.fields_by_number.get(reused_field.number)
    return (
        reused_field if reused_field and current_field and current_field.name != reused_field.name else None
    )
