"""Decrypts a batch in rounds, because a connection's password may be in a call of another connection.

A connection that lacks its password defers its messages. The keys that a round finds apply from the next
one, in all shards alike, so the result depends neither on the order of connections nor on the shard count.
"""

from collections.abc import Callable
from operator import itemgetter

from yarnsniff.dissect.exchange import KeyReport
from yarnsniff.dissect.key_store import KeyStore
from yarnsniff.dissect.unwrapping import UnwrapperSet
from yarnsniff.wire.sasl.handshake import PRIVACY, SaslHandshake

type _HandshakePredicate = Callable[[SaslHandshake], bool]


class KeyRounds:
    """Resumes the `deferring` unwrappers.

    `gather_reports` takes this shard's report of a round, and returns those of all shards.
    """

    def __init__(
        self,
        deferring: UnwrapperSet,
        key_store: KeyStore,
        gather_reports: Callable[[KeyReport], list[KeyReport]],
    ) -> None:
        self._deferring, self._key_store, self._gather_reports = deferring, key_store, gather_reports

    def resume_all(self) -> None:
        """Process all deferred messages: with a password if any round finds it, and otherwise without."""
        if self._run_rounds():
            # A signed message is readable without its password, and may contain those of others.
            self._resume_unwrappers(lambda handshake: handshake.protection != PRIVACY)
            self._run_rounds()
            self._resume_unwrappers(lambda handshake: True)

    def _run_rounds(self) -> bool:
        """Exchange and apply keys until none is new. Return True if any shard still defers messages."""
        while True:
            reports = self._gather_reports(
                KeyReport(*self._key_store.take_found_keys(), is_deferring=bool(self._deferring))
            )
            found_keys = (key for report in reports for key in report.keys)
            self._key_store.add_keys(sorted(found_keys, key=itemgetter(0)))
            is_deferring = any(report.is_deferring for report in reports)
            if not (is_deferring and any(report.has_new_key for report in reports)):
                return is_deferring
            self._resume_unwrappers(lambda handshake: not handshake.is_password_missing())

    def _resume_unwrappers(self, is_ready: _HandshakePredicate) -> None:
        for unwrapper in list(self._deferring):
            if is_ready(unwrapper.handshake):
                unwrapper.resume_messages()
