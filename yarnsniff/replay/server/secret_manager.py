"""Creates tokens that only this server accepts. As in Hadoop, a password is an HMAC of the identifier."""

import hmac
import os
from base64 import b64decode, b64encode

from yarnsniff.replay.session.bodies import encode_body
from yarnsniff.replay.target import Address
from yarnsniff.schema import load_era
from yarnsniff.schema.byte_reader import encode_vint
from yarnsniff.yarn.protocols import Fields
from yarnsniff.yarn.tokens import CREDENTIALS_MAGIC

AM_RM_TOKEN_KIND, NM_TOKEN_KIND, CONTAINER_TOKEN_KIND = "YARN_AM_RM_TOKEN", "NMToken", "ContainerToken"
_IDENTIFIER_TYPES = {
    AM_RM_TOKEN_KIND: "hadoop.yarn.AMRMTokenIdentifierProto",
    NM_TOKEN_KIND: "hadoop.yarn.NMTokenIdentifierProto",
    CONTAINER_TOKEN_KIND: "hadoop.yarn.ContainerTokenIdentifierProto",
}
_WRITABLE_FORMAT_VERSION = b"\0"


class SecretManager:
    def __init__(self) -> None:
        self._master_key = os.urandom(32)

    def compute_password(self, identifier: bytes) -> bytes:
        return hmac.digest(self._master_key, identifier, "sha256")

    def create_token(self, kind: str, claims: Fields, service: Address) -> Fields:
        """Return the fields of a TokenProto whose identifier contains `claims`."""
        identifier = encode_body(load_era("v9").type(_IDENTIFIER_TYPES[kind]), claims)
        return {
            "identifier": b64encode(identifier).decode(),
            "password": b64encode(self.compute_password(identifier)).decode(),
            "kind": kind,
            "service": str(service),
        }


def encode_credentials(token: Fields) -> bytes:
    """Return a Credentials file with `token`, in the Writable format, which every release reads."""
    alias = kind = token["kind"].encode()
    fields = (
        alias,
        b64decode(token["identifier"]),
        b64decode(token["password"]),
        kind,
        token["service"].encode(),
    )
    entry = b"".join(encode_vint(len(field)) + field for field in fields)
    token_count, secret_key_count = encode_vint(1), encode_vint(0)
    return CREDENTIALS_MAGIC + _WRITABLE_FORMAT_VERSION + token_count + entry + secret_key_count
