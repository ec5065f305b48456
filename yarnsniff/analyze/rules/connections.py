"""Rules for failures without a call: refused connections, abandoned handshakes and protocol mismatches."""

from dataclasses import dataclass
from typing import NamedTuple

from yarnsniff.analyze.findings import FindingType, Occurrence, Severity
from yarnsniff.analyze.formatting import format_count, format_duration
from yarnsniff.analyze.rules.error_causes import STANDBY_RM, WRONG_AUTHENTICATION, WRONG_PORT
from yarnsniff.analyze.rules.rule import MAX_ENTRY_COUNT, Rule, on, pop_idle_values
from yarnsniff.analyze.stats import get_host
from yarnsniff.dissect import Call, CallOrNotice, Connection, Notice, NoticeKind
from yarnsniff.dissect.connection_errors import NON_RPC_REPLY
from yarnsniff.lru_dict import LruDict
from yarnsniff.yarn.events import NodeActionReceived, NodeStateReported
from yarnsniff.yarn.protocols import DefaultPort, get_role

SERVER_DOWN = FindingType(
    "server-down",
    Severity.CRITICAL,
    "Server stopped listening",
    "It was stopped, crashed or became the standby: read the end of its log, and its host's dmesg.",
)
REFUSED = FindingType(
    "connection-refused",
    Severity.ERROR,
    "Connections refused",
    "Check that the daemon listens there. A standby RM does not: run `yarn rmadmin -getAllServiceState`.",
)

YARN_PORTS = {
    str(DefaultPort.SCHEDULER): "the ResourceManager's port for AMs",
    str(DefaultPort.RESOURCE_TRACKER): "the ResourceManager's port for nodes",
    str(DefaultPort.CLIENT): "the ResourceManager's port for clients",
    str(DefaultPort.ADMIN): "the ResourceManager's port for admins",
    str(DefaultPort.LOCALIZER): "the NodeManager's port for localizers",
    "8041": "the NodeManager's port for containers",
    "8050": "the ResourceManager's port for clients",  # Ambari's defaults
    "8025": "the ResourceManager's port for nodes",
    "45454": "the NodeManager's port for containers",
    "10020": "the JobHistory server's port",
    "10200": "the timeline server's port",
}
# An ApplicationMaster serves these, and its port closes when it exits.
_AM_PROTOCOLS = ("MRClientProtocol", "Umbilical", "DAGClient")

MIN_OUTAGE_SECONDS = 8.0  # refusals for this long are reported even if a connection then succeeds
RETRY_TIMEOUT = 5.0  # seconds after the last refusal without a successful connection
MIN_UNRESOLVED_COUNT = 3  # refusals, if the capture ends before RETRY_TIMEOUT
_HEDGING_SECONDS = 2.0  # a client that connects to all servers at once can be refused after its success
_IDLE_TIMEOUT = 60.0
_TOKEN_SELECTION_TIMEOUT = 1.5


def is_am_protocol(protocol: str | None) -> bool:
    return any(name in (protocol or "") for name in _AM_PROTOCOLS)


def _get_port(endpoint: str) -> str:
    return endpoint.rpartition(":")[2]


@dataclass(slots=True)
class _RefusalSeries:
    """The consecutive refusals of one client host by one server."""

    first_notice: Notice
    last_notice: Notice
    count: int = 0
    reported_count: int = 0

    @property
    def duration(self) -> float:
        return self.last_notice.time - self.first_notice.time


class _Success(NamedTuple):
    """An established connection."""

    server: str
    open_time: float


class ConnectionRefusedRule(Rule):
    """Reports refused connections to YARN's ports, and to ports that serve RPC in this traffic."""

    def initialize(self) -> None:
        self._refusal_series = LruDict[tuple[str, str], _RefusalSeries](MAX_ENTRY_COUNT)  # by host and server
        self._active_servers = LruDict[str, _Success](MAX_ENTRY_COUNT)
        self._client_successes = LruDict[tuple[str, str], _Success](MAX_ENTRY_COUNT)  # by host and port
        self._seen_connections = LruDict[tuple[str, float], None]()
        self._stopped_node_hosts = LruDict[str, None](MAX_ENTRY_COUNT)
        self._rpc_ports = LruDict[str, None]()
        self._standby_hosts = LruDict[str, None]()

    @on(Call)
    def on_call(self, call: Call) -> None:
        if call.rpc_response or call.problem != NON_RPC_REPLY:
            self._record_connection(call.connection, call)
        reports_standby = (
            call.method == "getServiceStatus" and (call.response or {}).get("state") == "STANDBY"
        )
        if reports_standby or (call.rpc_response and "is not Active" in (call.rpc_response.error or "")):
            self._standby_hosts.put(get_host(call.server), None)

    @on(NodeActionReceived, NodeStateReported)
    def on_node_transition(self, event: NodeActionReceived | NodeStateReported, call: Call) -> None:
        """Track the hosts whose NodeManager was told to shut down or has unregistered."""
        transition = event.action if isinstance(event, NodeActionReceived) else event.state
        if get_role(call.protocol) is not None:  # a report to a client or an AM, not the node's own call
            return
        if transition == "SHUTDOWN":
            self._stopped_node_hosts.put(get_host(call.client), None)
        elif transition == "NEW":
            self._stopped_node_hosts.pop(get_host(call.client), None)

    @on(Notice)
    def on_notice(self, notice: Notice) -> None:
        if notice.kind is not NoticeKind.REFUSED:
            if notice.connection and notice.kind not in (
                NoticeKind.RPC_ON_HTTP_PORT,
                NoticeKind.NON_RPC_REPLY,
            ):
                self._record_connection(notice.connection, notice)
            return
        key = (get_host(notice.client), notice.server)
        series = self._refusal_series.get(key)
        if series is None or self._resolve_series(series):
            series = _RefusalSeries(notice, notice)
        self._refusal_series.put(key, series)
        series.last_notice = notice
        series.count += 1
        if self._is_server_down(series) or (series.duration >= MIN_OUTAGE_SECONDS and series.count > 2):
            self._report_series(series)

    def on_tick(self, now: float) -> None:
        for series in pop_idle_values(
            self._refusal_series, lambda each: each.last_notice.time, now, _IDLE_TIMEOUT
        ):
            if not self._resolve_series(series):
                self._report_series(series)

    def finish(self, now: float) -> None:
        for series in self._refusal_series.values():
            if self._resolve_series(series):
                continue
            has_stopped_retrying = (
                self.context.is_observed(series.last_notice, RETRY_TIMEOUT)
                and now - series.last_notice.time >= RETRY_TIMEOUT
            )
            if (
                has_stopped_retrying
                or series.count >= MIN_UNRESOLVED_COUNT
                or get_host(series.last_notice.server) in self._standby_hosts
            ):
                self._report_series(series)

    def _record_connection(self, connection: Connection, result: CallOrNotice) -> None:
        """Record an established connection, once."""
        if (connection.client, connection.open_time) in self._seen_connections:
            return
        self._seen_connections.put((connection.client, connection.open_time), None)
        success, port = _Success(connection.server, connection.open_time), _get_port(connection.server)
        self._active_servers.put(connection.server, success)
        self._client_successes.put((get_host(connection.client), port), success)
        protocol = result.protocol if isinstance(result, Call) else connection.protocol
        if protocol and not is_am_protocol(protocol):
            self._rpc_ports.put(port, None)

    def _resolve_series(self, series: _RefusalSeries) -> bool:
        """Return True if a connection succeeded after `series`, and count it as ignored if unreported."""
        notice = series.last_notice
        retry = self._active_servers.get(notice.server)
        other = self._client_successes.get((get_host(notice.client), _get_port(notice.server)))
        if other and other.server != notice.server and other.open_time >= notice.time - _HEDGING_SECONDS:
            reason = f"clients that {notice.server} refused, as a standby does, failed over to {other.server}"
        elif retry and retry.open_time >= notice.time - 0.001:
            reason = f"clients that {notice.server} refused connected on a retry"
        else:
            return False
        if not series.reported_count:
            self.context.record_ignored(reason, notice)
        return True

    def _is_server_down(self, series: _RefusalSeries) -> bool:
        """Return True if the refusing server had accepted RPC connections earlier."""
        return series.last_notice.server in self._active_servers and self._is_rpc(series.last_notice.server)

    def _is_rpc(self, server: str) -> bool:
        return _get_port(server) in YARN_PORTS or _get_port(server) in self._rpc_ports

    def _report_series(self, series: _RefusalSeries) -> None:
        """Report the refusals of `series` that have not been reported yet."""
        server, client = series.last_notice.server, get_host(series.last_notice.client)
        if series.reported_count == series.count or not self._is_rpc(server):
            return
        port_description = f" ({YARN_PORTS[_get_port(server)]})" if _get_port(server) in YARN_PORTS else ""
        if get_host(server) in self._stopped_node_hosts and "ResourceManager" not in port_description:
            return
        refusal_text = f"refused {format_count(series.count, 'connection')} from {client}"
        refusal_text += f" over {format_duration(series.duration)}" if series.count > 1 else ""
        if self._is_server_down(series):
            finding_type, summary = (
                SERVER_DOWN,
                f"{server}{port_description} had been serving calls, and then {refusal_text}.",
            )
        elif get_host(server) in self._standby_hosts:
            finding_type, summary = (
                STANDBY_RM,
                f"{server}{port_description} {refusal_text}: that host is the standby.",
            )
        elif "ResourceManager" in port_description:
            finding_type, summary = (
                REFUSED,
                f"{server}{port_description} {refusal_text}: it is a standby, or it is down.",
            )
        else:
            finding_type, summary = REFUSED, f"{server}{port_description} {refusal_text}."
        unreported_count = series.count - series.reported_count
        evidence = [series.first_notice] if series.count == 1 else [series.first_notice, series.last_notice]
        self.report(
            Occurrence(
                finding_type,
                summary,
                evidence,
                get_host(server),
                repeat_count=unreported_count,
                weight=series.count,
            )
        )
        series.reported_count = series.count


class ProtocolMismatchRule(Rule):
    """Reports HTTP on an RPC port, RPC on another service's port, and abandoned handshakes."""

    @on(Notice)
    def on_notice(self, notice: Notice) -> None:
        client, server = get_host(notice.client), notice.server
        if notice.kind is NoticeKind.HTTP_ON_RPC_PORT:
            finding_type = WRONG_PORT.with_advice(
                "Point the browser, proxy or health check at the web port: 8088 or 8042."
            )
            summary = f"{client} sent an HTTP request to {server}, which is a Hadoop RPC port."
        elif notice.kind is NoticeKind.RPC_ON_HTTP_PORT:
            finding_type = WRONG_PORT
            summary = f"{client} sent Hadoop RPC to {server}, which is an HTTP port."
        elif notice.kind is NoticeKind.NON_RPC_REPLY:
            finding_type = WRONG_PORT.with_advice(
                "Check which process listens on that port, and any proxy or load balancer in front of it."
            )
            summary = f"{server} replied to {client} with data that is not Hadoop RPC."
        elif notice.kind is NoticeKind.HANDSHAKE_ABANDONED and not _is_client_timeout(notice):
            finding_type = WRONG_AUTHENTICATION.with_advice(
                "Check the client's ticket or token, the server's principal, and hadoop.rpc.protection."
            )
            summary = f"{client} abandoned the SASL handshake with {server}."
        else:
            return
        group_key = (notice.kind, server if notice.kind is NoticeKind.NON_RPC_REPLY else None)
        self.report(Occurrence(finding_type, summary, [notice], group_key, diagnostics=notice.detail))


def _is_client_timeout(notice: Notice) -> bool:
    """Return True if the client abandoned a token handshake because the server was slow.

    A client without a token disconnects immediately, so a late disconnect is no authentication failure.
    """
    assert notice.connection
    offers_only_tokens = all(auth.method == "TOKEN" for auth in notice.connection.handshake.offered_auths)
    return offers_only_tokens and notice.time - notice.connection.open_time > _TOKEN_SELECTION_TIMEOUT
