"""Overwrites the secrets in an Avro body without changing its length, by the same rules as its JSON."""

from collections.abc import Callable
from typing import Any

from yarnsniff.schema.avro import DECODE_ERRORS, AvroBodyType, AvroDecoder
from yarnsniff.schema.encoding import BodyError
from yarnsniff.schema.json_codec.scalars import encode_base64
from yarnsniff.schema.masking.overwrite import align_masked_text


def overwrite_avro_secrets(body_type: AvroBodyType, data: bytes) -> bytes:
    """Return `data` with all that `read` masks overwritten. Raise BodyError if it is invalid."""
    decoder = _AvroOverwriter(data, body_type._types)
    try:
        decoder.read_value(body_type._schema, ("", ""), 0)
    except (*DECODE_ERRORS, BodyError) as error:
        raise BodyError(f"not a valid {body_type.name}") from error
    if decoder.offset != len(data):
        raise BodyError(f"not a valid {body_type.name}")
    return bytes(decoder.result)


class _AvroOverwriter(AvroDecoder):
    def __init__(self, body: bytes, types: dict[str, Any]) -> None:
        super().__init__(body, types, show_secrets=False)
        self.result = bytearray(body)
        self._spans: list[slice] = []  # the byte ranges of the value that is being read

    def read_bytes(self, size: int) -> bytes:
        self._spans.append(slice(self.offset, self.offset + size))
        return super().read_bytes(size)

    def read_value(
        self, schema: Any, field: tuple[str, str], depth: int, mask: Callable[[str], str] | None = None
    ) -> Any:
        outer_spans, self._spans = self._spans, []
        masked_value = super().read_value(schema, field, depth, mask)
        if isinstance(masked_value, str | list):  # a list that reads its own bytes is a command
            for span, text in zip(
                self._spans, [masked_value] if isinstance(masked_value, str) else masked_value, strict=False
            ):
                if text != encode_base64(self.data[span]):
                    self.result[span] = align_masked_text(text, self.data[span])
        self._spans = outer_spans
        return masked_value
