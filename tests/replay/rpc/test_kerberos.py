"""Replay against a real KDC, ResourceManager and NodeManager."""

import asyncio
import json
import math
import shutil
import socket
import struct
import subprocess
import sys
from pathlib import Path

import pytest

from tests.lab import wait_for
from tests.replay.helpers import (
    FINISH,
    REGISTER,
    build_allocate,
    build_ask,
    build_session_from_calls,
    build_start,
    filter_by_role,
    list_differences,
    load_recorded_session,
    replay_at_max_speed,
)
from tests.support import CAPTURES, json_lines, run
from yarnsniff import replay
from yarnsniff.replay import Options, ReplayError, Target
from yarnsniff.replay.execution import am_token_transfer
from yarnsniff.replay.execution.download_stub import DownloadStub
from yarnsniff.replay.target import Address, ResourceManagerEndpoint
from yarnsniff.wire import v9
from yarnsniff.wire.events import SaslAuth, SaslMessage

pytestmark = pytest.mark.needs("jdk17", "mvn", "krb5kdc", "module:gssapi")

SHELL, FETCH_FAILURE = "3.4.2-shell.pcap", "incidents/localizer-fetch-failure.pcap"
ENCRYPTED = CAPTURES / "3.4.2-kerberos-privacy.pcap"
KEYTAB = CAPTURES / "3.4.2-kerberos-privacy.yarn.keytab"
MINIMAL_SESSION = build_session_from_calls(REGISTER, FINISH)
RM_PRINCIPAL, NM_PRINCIPAL = "yarn.resourcemanager.principal", "yarn.nodemanager.principal"


@pytest.fixture
def kerberos_cluster(shared_cluster, monkeypatch):
    """A cluster with `privacy`, and alice's ticket in the environment."""
    return use_ticket_cache(shared_cluster("3.4.2", kerberos="privacy"), monkeypatch)


def use_ticket_cache(cluster, monkeypatch):
    for name, value in cluster.env.items():
        monkeypatch.setenv(name, str(value))
    return cluster


def run_replay(source, *arguments):
    return run("replay", source, "--speed=max", *arguments)


def get_replay_error(*arguments):
    result = run_replay(CAPTURES / SHELL, *arguments)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1), result.stderr
    return result.stderr


def copy_conf(cluster, tmp_path, properties):
    """Return a copy of the configuration directory of `cluster`, with `properties` overridden."""
    conf = Path(shutil.copytree(cluster.conf_dir, tmp_path / "conf"))
    added = "".join(f"<property><name>{n}</name><value>{v}</value></property>" for n, v in properties.items())
    site = conf / "yarn-site.xml"
    site.write_text(site.read_text().replace("</configuration>", added + "</configuration>"))
    return conf


def replay_with_conf(conf, session=MINIMAL_SESSION):
    return replay.replay(session, Target.from_conf(conf), Options(speed=math.inf))


def replay_against_mock(messages, principal=None):
    async def send_messages(reader, writer):
        await reader.readexactly(len(v9.write_preamble(True)))
        for message in messages:
            await reader.readexactly(int.from_bytes(await reader.readexactly(4), "big"))
            writer.write(v9.write_sasl(message, False))
        writer.close()

    async def main():
        async with await asyncio.start_server(send_messages, "127.0.0.1", 0) as server:
            address = Address(*server.sockets[0].getsockname())
            target = Target((ResourceManagerEndpoint(address, address, principal),))
            await replay.run(replay.make_plan(MINIMAL_SESSION, Options()), target)

    asyncio.run(main())


def get_application_summary(cluster, application):
    report = cluster.applications()[application]
    return report["user"], report["state"], report["finalStatus"]


@pytest.mark.parametrize(
    ("release", "protection"),
    [("3.4.2", "authentication"), ("3.4.2", "integrity"), ("3.4.2", "privacy"), ("2.7.7", "privacy")],
)
def test_replay_each_protection_sends_am_and_localizer_calls(
    shared_cluster, fresh_cluster, monkeypatch, release, protection
):
    create_cluster = shared_cluster if (release, protection) == ("3.4.2", "privacy") else fresh_cluster
    cluster = use_ticket_cache(create_cluster(release, kerberos=protection), monkeypatch)
    for name, *target in (
        (SHELL, "--only=am", "--target", cluster.rm),
        (FETCH_FAILURE, "--conf", cluster.conf_dir),
    ):
        result = run_replay(CAPTURES / name, *target, "--json")
        assert result.returncode == 0, result.stdout + result.stderr
        assert get_application_summary(cluster, json.loads(result.stdout)["application"])[:2] == (
            "alice",
            "FINISHED",
        )
    cluster.wait_for_log("nm1", "transitioned from LOCALIZING to LOCALIZATION_FAILED")
    wait_for(lambda: cluster.rest("metrics")["clusterMetrics"]["containersAllocated"] == 0, "no containers")


def test_replay_encrypted_capture_with_keytab_matches(kerberos_cluster, tmp_path):
    assert run("sessions", ENCRYPTED, "--json").stdout == ""
    [listed] = json_lines(run("sessions", ENCRYPTED, "--keytab", KEYTAB, "--json").stdout)
    assert listed["user"] == "alice@LAB.EXAMPLE"
    file = tmp_path / "session.jsonl"
    assert run("extract", ENCRYPTED, "--keytab", KEYTAB, "-o", file).returncode == 0
    assert {"allocate", "startContainers"} <= {step.method for step in replay.load(file).steps}
    for source in ((file,), (ENCRYPTED, "--keytab", KEYTAB)):
        result = run_replay(*source, "--conf", kerberos_cluster.conf_dir)
        assert result.returncode == 0, result.stdout + result.stderr


def test_replay_other_ticket_runs_as_its_user(kerberos_cluster, monkeypatch):
    monkeypatch.setenv("KRB5CCNAME", kerberos_cluster.kinit("bob"))
    result = replay_at_max_speed(MINIMAL_SESSION, kerberos_cluster)
    assert get_application_summary(kerberos_cluster, result.outcome.application) == (
        "bob",
        "FINISHED",
        "SUCCEEDED",
    )
    assert any(
        "as bob, the user of the Kerberos ticket, not as alice" in note for note in result.verdict.notes
    )


def test_as_user_without_proxy_setting_names_setting(kerberos_cluster):
    line = get_replay_error("--target", kerberos_cluster.rm, "--as-user", "bob")
    assert "hadoop.proxyuser.alice.users to bob and hadoop.proxyuser.alice.hosts to 127.0.0.1" in line
    assert list_differences(replay_at_max_speed(MINIMAL_SESSION, kerberos_cluster, user="alice")) == []


def test_replay_with_proxy_setting_uses_unmanaged_am(fresh_cluster, monkeypatch):
    proxy = {"hadoop.proxyuser.alice.users": "alice,bob", "hadoop.proxyuser.alice.hosts": "127.0.0.1"}
    cluster = use_ticket_cache(fresh_cluster("3.4.2", kerberos="integrity", properties=proxy), monkeypatch)
    for user in (None, "bob"):
        result = replay_at_max_speed(MINIMAL_SESSION, cluster, user=user)
        application = cluster.applications()[result.outcome.application]
        assert list_differences(result) == []
        assert (application["user"], application["unmanagedApplication"]) == (user or "alice", True)


def test_token_transfer_unreachable_stub_names_hold_address(kerberos_cluster, monkeypatch):
    start_stub = DownloadStub.start

    async def start_and_close(stub, address):
        await start_stub(stub, address)
        await stub.close()

    monkeypatch.setattr(DownloadStub, "start", start_and_close)
    with pytest.raises(ReplayError, match=r"--hold-address .* set hadoop\.proxyuser\.alice\.users to alice"):
        replay_at_max_speed(MINIMAL_SESSION, kerberos_cluster)
    assert not kerberos_cluster.running_applications()


def test_token_transfer_unknown_queue_omits_hold_address(kerberos_cluster):
    with pytest.raises(ReplayError, match="nowhere") as caught:
        replay_at_max_speed(MINIMAL_SESSION, kerberos_cluster, queue="nowhere")
    assert "--hold-address" not in str(caught.value)


def test_token_transfer_payload_is_encrypted(kerberos_cluster, monkeypatch):
    payloads, get_token = [], am_token_transfer.AmTokenTransfer.get_token
    monkeypatch.setattr(
        am_token_transfer.AmTokenTransfer,
        "get_token",
        lambda self: payloads.append(self._download_stub.token_payload) or get_token(self),
    )
    replay_at_max_speed(MINIMAL_SESSION, kerberos_cluster)
    delivered = bytes.fromhex(payloads[-1])
    assert len(delivered) > 50
    assert b"YARN_AM_RM_TOKEN" not in delivered


def test_fixed_hold_port_serves_token_transfer_and_downloads(kerberos_cluster):
    with socket.create_server(("127.0.0.1", 0)) as probe_socket:
        port = probe_socket.getsockname()[1]
    session = filter_by_role(load_recorded_session(FETCH_FAILURE), "localizer")
    assert (
        list_differences(replay_at_max_speed(session, kerberos_cluster, hold_address=f"127.0.0.1:{port}"))
        == []
    )


def test_replay_failover_gets_ticket_for_each_rm(fresh_cluster, monkeypatch):
    cluster = use_ticket_cache(fresh_cluster("3.4.2", kerberos="privacy", ha=True), monkeypatch)
    cluster.failover()  # so that the first RM of the configuration is the standby
    session = build_session_from_calls(
        *(REGISTER, build_allocate(ask=[build_ask(1)]), build_allocate(granted=[2]), build_start(2)),
        *(
            build_allocate(ask=[build_ask(1)]),
            build_allocate(granted=[3]),
            build_start(3),
            build_allocate(exit_statuses={3: 0}),
            FINISH,
        ),
    )
    monkeypatch.setenv("KRB5CCNAME", cluster.kinit("bob"))  # a failover renews alice's cache
    target = Target.from_conf(cluster.conf_dir)
    result = replay.replay(session, target, observer=lambda index, _: index == 3 and cluster.failover())
    assert list_differences(result) == []
    assert any("failed over" in note for note in result.verdict.notes)
    assert get_application_summary(cluster, result.outcome.application) == ("bob", "FINISHED", "SUCCEEDED")
    tickets = subprocess.check_output(["klist"], text=True)
    assert all(f"yarn/{cluster.ip(rm)}@LAB.EXAMPLE" in tickets for rm in ("rm1", "rm2"))


def test_login_without_ticket_suggests_kinit(kerberos_cluster, monkeypatch, tmp_path):
    monkeypatch.setenv("KRB5CCNAME", f"FILE:{tmp_path}/none")
    line = get_replay_error("--target", kerberos_cluster.rm)
    assert "no Kerberos ticket" in line
    assert "run kinit" in line


def test_login_expired_ticket_suggests_kinit(kerberos_cluster, monkeypatch):
    monkeypatch.setenv("KRB5CCNAME", kerberos_cluster.kinit("bob", "-l", "1s"))
    wait_for(lambda: subprocess.run(["klist", "-s"]).returncode, "the ticket to expire")
    assert "ticket has expired; run kinit" in get_replay_error("--target", kerberos_cluster.rm)


@pytest.mark.parametrize(
    ("has_service_ticket", "expected_error"), [(False, "too far from the KDC's"), (True, "for clock skew")]
)
def test_login_clock_skew_suggests_synchronization(
    kerberos_cluster, monkeypatch, has_service_ticket, expected_error
):
    cache = kerberos_cluster.kinit("bob")
    monkeypatch.setenv("KRB5CCNAME", cache)
    if has_service_ticket:  # then the RM notices, and not the KDC
        subprocess.check_output(["kvno", f"yarn/{kerberos_cluster.ip('rm')}"])
    # libkrb5 adds the offset in a cache's header to the time that it reads.
    path = Path(cache.removeprefix("FILE:"))
    data = path.read_bytes()
    assert data[:8] == struct.pack(">4H", 0x504, 12, 1, 8)
    path.write_bytes(data[:8] + struct.pack(">i", 3600) + data[12:])
    line = get_replay_error("--target", kerberos_cluster.rm)
    assert expected_error in line
    assert "synchronize the clocks" in line


@pytest.mark.parametrize("setting", [RM_PRINCIPAL, NM_PRINCIPAL])
def test_login_unexpected_server_principal_raises_error(kerberos_cluster, tmp_path, setting):
    conf = copy_conf(kerberos_cluster, tmp_path, {setting: "other/_HOST@LAB.EXAMPLE"})
    with pytest.raises(
        ReplayError, match=f"advertises the principal yarn/127.*expects other/127.*correct {setting} there"
    ):
        replay_with_conf(conf, filter_by_role(load_recorded_session(FETCH_FAILURE), "localizer"))
    assert not kerberos_cluster.running_applications()


def test_login_principal_pattern_overrides_principal(kerberos_cluster, tmp_path):
    settings = {RM_PRINCIPAL: "other/_HOST@LAB.EXAMPLE", f"{RM_PRINCIPAL}.pattern": "yarn/*@LAB.EXAMPLE"}
    assert replay_with_conf(copy_conf(kerberos_cluster, tmp_path, settings)).verdict.same


def test_login_unknown_realm_names_principal(kerberos_cluster, tmp_path):
    conf = copy_conf(kerberos_cluster, tmp_path, {RM_PRINCIPAL: "yarn/_HOST@OTHER.EXAMPLE"})
    assert "KDC does not know the server's principal yarn/127" in get_replay_error("--conf", conf)


def test_login_non_default_realm_uses_domain_realm(kerberos_cluster, monkeypatch, tmp_path):
    conf = Path(kerberos_cluster.env["KRB5_CONFIG"]).read_text().replace("realm = LAB.", "realm = OTHER.")
    (tmp_path / "krb5.conf").write_text(f"{conf}[domain_realm]\n{kerberos_cluster.ip('rm')} = LAB.EXAMPLE\n")
    monkeypatch.setenv("KRB5CCNAME", kerberos_cluster.kinit("bob"))
    monkeypatch.setenv("KRB5_CONFIG", str(tmp_path / "krb5.conf"))
    assert list_differences(replay_at_max_speed(MINIMAL_SESSION, kerberos_cluster)) == []


def test_login_unauthenticated_server_raises_error(kerberos_cluster):
    offer = SaslMessage(
        "NEGOTIATE", None, (SaslAuth("KERBEROS", "GSSAPI", "yarn", kerberos_cluster.ip("rm")),)
    )
    with pytest.raises(ReplayError, match="did not authenticate itself as yarn/127"):
        replay_against_mock([offer, SaslMessage("SUCCESS")])


def test_login_non_canonical_address_uses_canonical_name(kerberos_cluster):
    canonical = socket.gethostbyaddr("127.0.0.1")[0].lower()
    offer = SaslMessage("NEGOTIATE", None, (SaslAuth("KERBEROS", "GSSAPI", "yarn", canonical),))
    with pytest.raises(ReplayError, match=f"KDC does not know the server's principal yarn/{canonical}@LAB"):
        replay_against_mock([offer], "yarn/127.0.0.1@LAB.EXAMPLE")


def test_login_uses_configured_protection(kerberos_cluster, tmp_path):
    conf = copy_conf(kerberos_cluster, tmp_path / "one", {"hadoop.rpc.protection": "integrity"})
    assert "offers the protection privacy, but hadoop.rpc.protection is integrity" in get_replay_error(
        "--conf", conf
    )
    conf = copy_conf(kerberos_cluster, tmp_path / "two", {"hadoop.rpc.protection": "Integrity, privacy"})
    assert replay_with_conf(conf).verdict.same
    conf = copy_conf(kerberos_cluster, tmp_path / "typo", {"hadoop.rpc.protection": "private"})
    assert "is private, not among privacy, integrity, authentication" in get_replay_error("--conf", conf)


def test_login_weaker_security_than_configured_raises_error(cluster, tmp_path):
    kerberos = {"hadoop.security.authentication": "kerberos"}
    assert "does not offer Kerberos" in get_replay_error(
        "--conf", copy_conf(cluster, tmp_path / "one", kerberos)
    )
    allowed = kerberos | {"ipc.client.fallback-to-simple-auth-allowed": "true"}
    assert replay_with_conf(copy_conf(cluster, tmp_path / "two", allowed)).verdict.same
    with pytest.raises(ReplayError, match=r"no protection among privacy; correct hadoop\.rpc\.protection"):
        replay_with_conf(copy_conf(cluster, tmp_path / "three", {"hadoop.rpc.protection": "privacy"}))


def test_login_without_gssapi_names_extra(kerberos_cluster, monkeypatch):
    monkeypatch.setitem(sys.modules, "gssapi", None)
    with pytest.raises(ReplayError, match=r"pip install 'yarnsniff\[kerberos\]'$"):
        replay_at_max_speed(MINIMAL_SESSION, kerberos_cluster)


def test_login_unresponsive_kdc_does_not_block_event_loop(kerberos_cluster, monkeypatch, tmp_path):
    monkeypatch.setenv("KRB5CCNAME", kerberos_cluster.kinit("bob"))

    async def close_kdc_after_request():
        kdc_connection = asyncio.get_running_loop().create_future()
        kdc = await asyncio.start_server(lambda _, writer: kdc_connection.set_result(writer), "127.0.0.1", 0)
        realm = f"LAB.EXAMPLE = {{\nkdc = 127.0.0.1:{kdc.sockets[0].getsockname()[1]}\n}}"
        defaults = "default_realm = LAB.EXAMPLE\ndns_lookup_kdc = false\nudp_preference_limit = 1"
        (tmp_path / "krb5.conf").write_text(f"[libdefaults]\n{defaults}\n[realms]\n{realm}\n")
        monkeypatch.setenv("KRB5_CONFIG", str(tmp_path / "krb5.conf"))
        task = asyncio.ensure_future(
            replay.run(replay.make_plan(MINIMAL_SESSION, Options()), Target.at(kerberos_cluster.rm))
        )
        writer = await asyncio.wait_for(kdc_connection, 30)
        assert not task.done()
        kdc.close()
        writer.close()
        await task

    with pytest.raises(ReplayError, match=r"no KDC responds for yarn/.*check krb5\.conf"):
        asyncio.run(close_kdc_after_request())
