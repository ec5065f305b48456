"""Stores the keys that decrypt connections: those from keytabs, and those that earlier calls carried."""

import hmac
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, cached_property
from hashlib import sha256
from typing import TYPE_CHECKING, Any

from google.protobuf.descriptor import Descriptor, FieldDescriptor

from yarnsniff.dissect.call import Call
from yarnsniff.dissect.exchange import FoundKey
from yarnsniff.errors import YarnsniffError
from yarnsniff.lru_dict import LruDict
from yarnsniff.schema import BodyError, BodyType, load_era
from yarnsniff.schema.field_access import read_field_values
from yarnsniff.wire.sasl.keytab import MAGIC, KeytabEntry, parse_keytab
from yarnsniff.wire.v9 import ERA
from yarnsniff.yarn.tokens import parse_token_identifier, read_credentials

if TYPE_CHECKING:
    from yarnsniff.wire.sasl.kerberos import KerberosAcceptor, KerberosContext

MAX_KEYTAB_SIZE = 64 << 20
MAX_PASSWORD_COUNT = 100_000
MAX_MASTER_KEY_COUNT = 20_000
_MAX_SECRET_LENGTH = 128
_MAX_SECRETS_PER_NAME = 8  # each attempt of a job gives the same identifier a new password
_TOKEN_MACS = ("sha1", "sha256", "sha384", "sha512")  # hadoop.security.secret-manager.key-generator.algorithm

# Tokens that authenticate no RPC connection, and are numerous enough to evict those that do.
_IGNORED_TOKEN_FIELDS = frozenset(
    ("container_token", "update_container_token", "increase_containers", "blockToken", "blockTokens")
)


class _SecretCache:
    """Secrets by name. Above `max_size` names, the least recently added or read one is evicted."""

    def __init__(self, max_size: int) -> None:
        self._entries: LruDict[Hashable, tuple[bytes, ...]] = LruDict(max_size)

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, name: Hashable) -> tuple[bytes, ...]:
        if secrets := self._entries.get(name, ()):
            self._entries.move_to_end(name)
        return secrets

    def add(self, name: Hashable, secret: bytes) -> None:
        if secret not in (secrets := self.get(name)):
            self._entries.put(name, (secret, *secrets)[:_MAX_SECRETS_PER_NAME])


class KeyStore:
    """The `KeyProvider` of a dissection: the entries of `keytabs`, and the keys from `add_keys`."""

    def __init__(self, keytabs: Sequence[str | os.PathLike[str]]) -> None:
        self._entries = [entry for path in keytabs for entry in _read_keytab(path)]
        # Keyed by the hash of the token identifier, which may be long.
        self._passwords = _SecretCache(MAX_PASSWORD_COUNT)
        # NM token keys by key id, and client-to-AM keys by attempt id.
        self._master_keys = _SecretCache(MAX_MASTER_KEY_COUNT)
        self._found_keys: dict[tuple[Hashable, bytes], int] = {}  # packet numbers, by name and secret

    def __len__(self) -> int:
        return len(self._passwords) + len(self._master_keys)

    def accept_kerberos_token(self, token: bytes) -> KerberosContext:
        return self._acceptor.accept_token(token)

    def iter_passwords(self, identifier: bytes) -> Iterator[bytes]:
        """Yield the candidate passwords of a token: captured ones, then those derived from master keys."""
        yield from self._passwords.get(sha256(identifier).digest())
        for key in self._master_keys.get(_get_master_key_name(identifier)):
            yield from (hmac.digest(key, identifier, mac) for mac in _TOKEN_MACS)

    def collect_keys(self, call: Call) -> None:
        """Find the token passwords and master keys in the bodies of `call`, for `take_found_keys`."""
        if call.operation.era != ERA:
            return
        for body_type, body in (
            (call.request_type, call.request_body),
            (call.response_type, call.response_body),
        ):
            if body_type and body:
                for path, collector in _list_key_fields(body_type):
                    for value in read_field_values(body_type, body, path):
                        collector(self, value, call)

    def take_found_keys(self) -> tuple[list[FoundKey], bool]:
        """Return the keys that were found since the last call, and whether any is not stored yet."""
        found_keys, self._found_keys = self._found_keys, {}
        has_new_key = any(secret not in self._select_cache(name).get(name) for name, secret in found_keys)
        return [(number, name, secret) for (name, secret), number in found_keys.items()], has_new_key

    def add_keys(self, keys: Iterable[FoundKey]) -> None:
        for _, name, secret in keys:
            self._select_cache(name).add(name, secret)

    def _select_cache(self, name: Hashable) -> _SecretCache:
        return self._passwords if isinstance(name, bytes) else self._master_keys

    def _record_key(self, name: Hashable, secret: bytes, call: Call) -> None:
        if 0 < len(secret) <= _MAX_SECRET_LENGTH:
            self._found_keys[name, secret] = max(call.packet_number, self._found_keys.get((name, secret), 0))

    @cached_property
    def _acceptor(self) -> KerberosAcceptor:
        from yarnsniff.wire.sasl.kerberos import KerberosAcceptor  # deferred: it imports scapy

        return KerberosAcceptor(self._entries)

    def _collect_token(self, token: Any, call: Call) -> None:
        self._record_key(sha256(token.identifier).digest(), token.password, call)

    def _collect_credentials(self, blob: bytes, call: Call) -> None:
        with suppress(BodyError):
            for token in read_credentials(blob):
                self._collect_token(token, call)

    def _collect_node_key(self, key: Any, call: Call) -> None:
        self._record_key(key.key_id, key.bytes, call)

    def _collect_client_key(self, key: bytes, call: Call) -> None:
        if call.attempt:
            self._record_key(call.attempt, key, call)


_KeyCollector = Callable[[KeyStore, Any, Call], None]

# By field name; TokenProto fields are matched by type. The job token in service_data has another
# password, so it is not collected.
_KEY_COLLECTORS: dict[str, _KeyCollector] = {
    "tokens": KeyStore._collect_credentials,
    "credentialsForApp": KeyStore._collect_credentials,
    "nm_token_master_key": KeyStore._collect_node_key,
    "last_known_nm_token_master_key": KeyStore._collect_node_key,
    "client_to_am_token_master_key": KeyStore._collect_client_key,
}


@cache
def _list_key_fields(body_type: BodyType) -> list[tuple[str, _KeyCollector]]:
    """Return the path and the collector of each field of `body_type` that can contain a key."""
    return list(_iter_key_fields(body_type.descriptor, ()))


def _iter_key_fields(
    message: Descriptor, ancestors: tuple[Descriptor, ...]
) -> Iterator[tuple[str, _KeyCollector]]:
    for field in message.fields:
        if collector := _get_key_collector(field):
            yield field.name, collector
        elif (nested := field.message_type) and nested not in ancestors:
            yield from (
                (f"{field.name}.{path}", nested_collector)
                for path, nested_collector in _iter_key_fields(nested, (*ancestors, message))
            )


def _get_key_collector(field: FieldDescriptor) -> _KeyCollector | None:
    field_type = field.message_type.name if field.message_type else field.type
    if field_type == "TokenProto":
        return None if field.name in _IGNORED_TOKEN_FIELDS else KeyStore._collect_token
    return (
        _KEY_COLLECTORS.get(field.name)
        if field_type in ("MasterKeyProto", FieldDescriptor.TYPE_BYTES)
        else None
    )


def _get_master_key_name(identifier: bytes) -> str | int | None:
    """Return the name of the master key from which the password of token `identifier` is derived."""
    identity = parse_token_identifier(identifier)
    if identity.kind == "YARN_CLIENT_TOKEN":
        return identity.attempt
    if identity.kind != "NMToken":
        return None
    key_ids = read_field_values(load_era(ERA).type("hadoop.yarn.NMTokenIdentifierProto"), identifier, "keyId")
    return key_ids[0] if key_ids else int.from_bytes(identifier[-4:], "big", signed=True)  # a Writable


def _read_keytab(path: str | os.PathLike[str]) -> list[KeytabEntry]:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_KEYTAB_SIZE + 1)
        if data and not data.startswith(MAGIC):
            problem = "it is not a keytab"
        elif len(data) > MAX_KEYTAB_SIZE:
            problem = f"it is over the limit of {MAX_KEYTAB_SIZE >> 20} MiB"
        elif entries := parse_keytab(data):
            return entries
        else:
            problem = "it contains no keys"
    except OSError as error:
        problem = str(error.strerror)
    except EOFError:
        problem = "it is truncated or corrupt"
    raise YarnsniffError(f"cannot use the keytab {os.fspath(path)}: {problem}")
