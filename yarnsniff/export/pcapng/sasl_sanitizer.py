"""Masks SASL handshake tokens, apart from the parts that identify the client and the protection."""

import re

from yarnsniff.schema.masking.overwrite import mask_bytes

_DIRECTIVE = re.compile(rb'([a-z-]{1,16}=)("?)((?<=")(?:[^"\\]|\\.)*|[^",]*)\2(,|\Z)')
_SCRAM_USER = re.compile(rb"[nyp][^,]*,[^,]*,n=[A-Za-z0-9+/=]+,")
# The user name is the token identifier. Nonces and digests would allow an offline attack on the password.
_PUBLIC_DIRECTIVES = b"algorithm= charset= cipher= digest-uri= maxbuf= nc= qop= realm= username=".split()
_SECRET_DIRECTIVES = b"cnonce= nonce= response= rspauth=".split()


def sanitize_sasl_token(token: bytes) -> bytes:
    """Return a masked `token` of the same length.

    DIGEST-MD5 and SCRAM tokens keep the user name. Any other, such as a Kerberos ticket, is fully masked.
    """
    if match := _SCRAM_USER.match(token):
        return match[0] + mask_bytes(token[match.end() :])
    parts, offset = [], 0
    while match := _DIRECTIVE.match(token, offset):
        name, quote, value, comma = match.groups()
        if name in _PUBLIC_DIRECTIVES:
            parts.append(match[0])
        elif name in _SECRET_DIRECTIVES:
            parts.append(name + quote + mask_bytes(value) + quote + comma)
        else:
            parts.append(mask_bytes(name + quote + value + quote) + comma)
        offset = match.end()
    return b"".join(parts) + mask_bytes(token[offset:])
