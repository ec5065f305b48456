"""RPC version 8: Hadoop 2.0.3 to 2.0.6. It is version 7 with one more reply in a Kerberos handshake."""

from yarnsniff.wire.codec import MAGIC
from yarnsniff.wire.legacy.sasl_state import SIMPLE_AUTH_CODE
from yarnsniff.wire.legacy.v7 import Version7, write_context, write_request, write_response

__all__ = ["Version7Or8", "Version8", "write_context", "write_preamble", "write_request", "write_response"]


class Version8(Version7):
    VERSION = 8
    KERBEROS_REPLY_COUNT = 3
    name = "8"


class Version7Or8(Version8):
    """The codec of a connection whose preamble was not captured. Later frames are the same in 7 and 8."""

    name = "7 or 8"


def write_preamble() -> bytes:
    return MAGIC + bytes([8, SIMPLE_AUTH_CODE, 0])
