"""Recognition of Kudu RPC, which Impala also uses. It shares the preamble of Hadoop RPC version 9."""

import re

DESCRIPTION = "connections in Kudu RPC (Kudu or Impala), which is not Hadoop RPC"

# Kudu's call id is an int32, so -33 (negotiation) and -3 (context) take 10 bytes. Hadoop's take at most 5.
_CONTROL_HEADER = rb"[\x08\x18][\xdf\xfd]\xff{8}\x01"
# The call id, then `remote_method` with its service name. Hadoop's header starts with `rpcKind`.
_REQUEST_HEADER = rb"\x18[\x80-\xff]{0,4}[\x00-\x7f]\x32.\x0a.[\w.]{1,127}\x12"
_FRAME = re.compile(rb"....[\x80-\xff]?[\x01-\x7f](?:%b|%b)" % (_CONTROL_HEADER, _REQUEST_HEADER), re.DOTALL)


def is_kudu_frame(data: bytes, offset: int = 0) -> bool:
    """Return whether a Kudu request, negotiation or context frame starts at `offset`."""
    return _FRAME.match(data, offset) is not None
