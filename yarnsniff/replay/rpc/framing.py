"""The frame writers and the codec that a client uses in each RPC dialect."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from types import ModuleType

from yarnsniff.replay.errors import ReplayError
from yarnsniff.schema import load_era
from yarnsniff.wire import v9
from yarnsniff.wire.codec import Codec
from yarnsniff.wire.dialects import ERAS_BY_DIALECT, list_dialect_protocols
from yarnsniff.wire.events import ConnectionContext, SaslMessage, WrappedMessage
from yarnsniff.wire.legacy import v5, v7, v8
from yarnsniff.yarn.protocols import get_role

KERBEROS_UNSUPPORTED = "replay does not support Kerberos before RPC version 9"


@dataclass(frozen=True)
class ClientFraming:
    """Encodes a client's frames. `codec` decodes the server's."""

    codec: type[Codec]
    write_preamble: Callable[[bool], bytes]  # (use_sasl)
    write_sasl: Callable[[SaslMessage | WrappedMessage, bool], bytes]  # (message, from_client)
    write_context: Callable[[bytes, ConnectionContext], bytes]  # (client_id, context)
    write_request: Callable[
        [int, bytes, str, str, bytes], bytes
    ]  # (call_id, client_id, protocol, method, body)


def _reject_sasl(*_: object) -> bytes:
    raise ReplayError(f"this login requires SASL; {KERBEROS_UNSUPPORTED}")


def _build_legacy_framing(codec: type[Codec], writers: ModuleType) -> ClientFraming:
    """Adapt the `writers` of a dialect before version 9, which take no client id and support no SASL."""

    @cache
    def get_protocol_name(protocol: str | None) -> str:
        """Return this dialect's name for `protocol`. An era that two dialects share has both names."""
        names = list_dialect_protocols(load_era(ERAS_BY_DIALECT[codec.name][0]), codec.name)
        return next(name for name in names if get_role(name) == get_role(protocol))

    return ClientFraming(
        codec,
        lambda use_sasl: _reject_sasl() if use_sasl else writers.write_preamble(),
        _reject_sasl,
        lambda _, context: writers.write_context(
            replace(context, protocol=get_protocol_name(context.protocol))
        ),
        lambda call_id, _, protocol, method, body: writers.write_request(
            call_id, get_protocol_name(protocol), method, body
        ),
    )


FRAMING_BY_DIALECT = {
    "5": _build_legacy_framing(v5.Version5, v5),
    "7": _build_legacy_framing(v7.Version7, v7),
    "8": _build_legacy_framing(v8.Version8, v8),
    "7 or 8": _build_legacy_framing(v8.Version7Or8, v8),
    "9": ClientFraming(v9.Version9, v9.write_preamble, v9.write_sasl, v9.write_context, v9.write_request),
}
