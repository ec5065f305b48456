"""Turns calls into events. This package is the only code that names protobuf fields to interpret them."""

from collections.abc import Iterator

from yarnsniff.yarn.decoding import applications, containers, nodes, tez
from yarnsniff.yarn.decoding.decoder import CallFields, Decoder
from yarnsniff.yarn.decoding.legacy import CURRENT_ERA, normalize_request, normalize_response
from yarnsniff.yarn.events import Event

DECODERS: dict[str, Decoder] = applications.DECODERS | containers.DECODERS | nodes.DECODERS | tez.DECODERS

__all__ = ["DECODERS", "CallFields", "decode_events"]


def decode_events(call: CallFields, era: str) -> Iterator[Event]:
    """Iterate over the events of `call`, whose bodies have the field names of `era`."""
    if (decoder := DECODERS.get(call.method)) is None:
        return iter(())
    if era != CURRENT_ERA:
        call = call._replace(
            request=normalize_request(era, call.method, call.request),
            response=normalize_response(era, call.method, call.response),
        )
    return decoder.decode(call)
