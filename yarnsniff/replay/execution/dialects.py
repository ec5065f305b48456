"""Selects how to connect to a target and become an AM, according to the session's RPC dialect."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from yarnsniff.replay.errors import ReplayError
from yarnsniff.replay.execution import legacy_cluster
from yarnsniff.replay.execution.cluster_client import AmCredentials, ClusterClient, start_unmanaged_am
from yarnsniff.replay.execution.legacy_cluster import LegacyClusterClient
from yarnsniff.replay.options import Options
from yarnsniff.replay.planning.dialect_support import SUPPORT_BY_DIALECT, get_dialect_support
from yarnsniff.replay.rpc.client import RpcClient
from yarnsniff.replay.rpc.connection import VersionMismatchError
from yarnsniff.replay.rpc.framing import FRAMING_BY_DIALECT, ClientFraming
from yarnsniff.replay.rpc.login import SimpleLogin
from yarnsniff.replay.session.extraction import UnsupportedDialectError
from yarnsniff.replay.session.model import Session, get_session_methods
from yarnsniff.replay.target import Target


class ReplayDialect(NamedTuple):
    """The steps of a replay that depend on the RPC dialect."""

    name: str
    cluster_class: type[ClusterClient]
    start_am: Callable[[ClusterClient, str], Awaitable[AmCredentials]]
    verify_am: Callable[[ClusterClient], Awaitable[None]] | None = None  # raises if the attempt ended early
    compatible_versions: tuple[str, ...] = ()  # server versions that also accept this dialect's sessions

    @property
    def framing(self) -> ClientFraming:
        return FRAMING_BY_DIALECT[self.name]

    @property
    def client_era(self) -> str:
        """The schema era of the calls that the replay makes to the RM's client port."""
        return SUPPORT_BY_DIALECT[self.name].eras[0]


DIALECTS = {
    "5": ReplayDialect(
        "5", LegacyClusterClient, legacy_cluster.start_placeholder_am, legacy_cluster.verify_placeholder_am
    ),
    # Versions 7 and 8 differ only in the version byte and in Kerberos logins.
    **{
        name: ReplayDialect(
            name, LegacyClusterClient, legacy_cluster.start_tokenless_am, compatible_versions=("7", "8")
        )
        for name in ("7", "8", "7 or 8")
    },
    "9": ReplayDialect("9", ClusterClient, start_unmanaged_am),
}


def get_dialect(session: Session) -> ReplayDialect:
    """Return the dialect of `session`. Raise ReplayError if it cannot be replayed."""
    get_dialect_support(session)
    return DIALECTS[session.dialect]


async def connect_to_target(
    target: Target, session: Session, options: Options
) -> tuple[ReplayDialect, ClusterClient, str]:
    """Connect in the dialect of `session`, or in a compatible one that `target` uses, and discover its nodes.

    Returns the dialect, the client and a new application id.
    """

    async def connect(dialect: ReplayDialect) -> tuple[ReplayDialect, ClusterClient, str]:
        client_session = replace(session, era=dialect.client_era)
        cluster = dialect.cluster_class(target, client_session, options, dialect.framing)
        try:
            return dialect, cluster, await cluster.discover_nodes()
        except BaseException:
            await cluster.terminate_application(is_finished=False)
            raise

    session_dialect = get_dialect(session)
    try:
        return await connect(session_dialect)
    except VersionMismatchError as error:
        if error.server_version not in session_dialect.compatible_versions:
            raise
        server_dialect = DIALECTS[error.server_version]
    return await connect(server_dialect)


async def probe_rpc_version(target: Target, timeout: float) -> str | None:
    """Return the RPC version of the first RM of `target`, or None if it does not respond.

    The probe uses the oldest dialect. A newer server rejects it before any login, and names its own version.
    """
    dialect, method = DIALECTS["5"], "getClusterMetrics"
    address = target.resource_managers[0].client_address
    client = RpcClient([address], dialect.framing, lambda: SimpleLogin("yarnsniff"), timeout)
    try:
        reply = await client.call(method, get_session_methods(dialect.client_era)[method], b"")
    except VersionMismatchError as error:
        return error.server_version
    finally:
        client.close()
    return None if reply.answer.status == "NO_RESPONSE" else dialect.name


@contextmanager
def add_target_version_to_errors(target: Target, timeout: float) -> Iterator[None]:
    """Convert an UnsupportedDialectError into a ReplayError that also names the RPC version of `target`."""
    try:
        yield
    except UnsupportedDialectError as error:
        version = asyncio.run(probe_rpc_version(target, timeout))
        result = f"uses version {version}" if version else "does not respond in any of those"
        raise ReplayError(f"{error}; {target} {result}") from None
