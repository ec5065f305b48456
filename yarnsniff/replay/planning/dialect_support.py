"""The RPC dialects that can be replayed, with the eras and calls that each supports."""

from typing import NamedTuple

from yarnsniff.replay.errors import ReplayError
from yarnsniff.replay.session.model import Session
from yarnsniff.wire.dialects import ERAS_BY_DIALECT
from yarnsniff.yarn.decoding.legacy import CURRENT_ERA


class DialectSupport(NamedTuple):
    """What a replay can send in one RPC dialect."""

    eras: tuple[str, ...]  # eras that a session may have; the replay's own calls use the first
    supports_node_calls: bool = False  # whether calls to NodeManagers and localizer ports are sent


def _list_alpha_eras(dialect: str) -> tuple[str, ...]:
    """Return the eras of `dialect`, then the other eras of RPC versions 7 and 8, which share a framing."""
    return tuple(dict.fromkeys((*ERAS_BY_DIALECT[dialect], *ERAS_BY_DIALECT["7 or 8"])))


SUPPORT_BY_DIALECT = {
    "5": DialectSupport(ERAS_BY_DIALECT["5"]),
    "7": DialectSupport(_list_alpha_eras("7")),
    "8": DialectSupport(_list_alpha_eras("8")),
    "7 or 8": DialectSupport(_list_alpha_eras("7 or 8")),
    "9": DialectSupport((CURRENT_ERA,), supports_node_calls=True),
}


def get_dialect_support(session: Session) -> DialectSupport:
    """Return the entry for `session.dialect`. Raise ReplayError if its dialect or era cannot be replayed."""
    support = SUPPORT_BY_DIALECT.get(session.dialect)
    if support and session.era in support.eras:
        return support
    reason = f"has era {' or '.join(support.eras)}" if support else "is none of 5, 7, 8 and 9"
    raise ReplayError(
        f"the session is of RPC dialect {session.dialect} and era {session.era}, but that dialect {reason}"
    )
