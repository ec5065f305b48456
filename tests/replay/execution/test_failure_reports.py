"""The errors and warnings for a rejected output file, a failed login and a failed cleanup."""

import asyncio
import math
import signal
import subprocess

import pytest

from tests.lab import wait_for
from tests.replay.helpers import REGISTER, build_allocate, build_session_from_calls, format_session
from tests.support import COMMAND, run
from yarnsniff import replay
from yarnsniff.replay.execution.cluster_client import ClusterClient
from yarnsniff.replay.rpc.connection import RpcConnection
from yarnsniff.replay.rpc.framing import FRAMING_BY_DIALECT
from yarnsniff.replay.rpc.login import TokenLogin
from yarnsniff.replay.server import recorded_target
from yarnsniff.replay.target import Address
from yarnsniff.wire import v9
from yarnsniff.wire.events import SaslAuth, SaslMessage


@pytest.mark.parametrize("name", ["a.jsonl", "a.txt"])
def test_junit_session_file_is_not_overwritten(tmp_path, name):
    for file in (tmp_path / name, tmp_path / "b.jsonl"):
        file.write_text(format_session(REGISTER))
    result = run("replay", "--target", "recorded", "--junit", tmp_path / name, tmp_path / "b.jsonl")
    assert (tmp_path / name).read_text() == format_session(REGISTER)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "session file" in result.stderr


def test_junit_earlier_report_is_overwritten(tmp_path):
    (tmp_path / "a.jsonl").write_text(format_session(REGISTER))
    (tmp_path / "report.json").write_text("<old/>")
    run("replay", tmp_path / "a.jsonl", "--target", "recorded", "--junit", tmp_path / "report.json")
    assert "<testsuite" in (tmp_path / "report.json").read_text()


def test_token_login_other_mechanism_is_named():
    offer = v9.write_sasl(
        SaslMessage("NEGOTIATE", None, (SaslAuth("TOKEN", "SCRAM-SHA-256", "", "default"),)), False
    )

    async def send_offer(reader, writer):
        await reader.read(1)
        writer.write(offer)
        writer.close()

    async def log_in():
        async with await asyncio.start_server(send_offer, "127.0.0.1", 0) as server:
            address = Address(*server.sockets[0].getsockname())
            connection = RpcConnection(address, FRAMING_BY_DIALECT["9"])
            await asyncio.get_running_loop().create_connection(lambda: connection, *address)
            try:
                await TokenLogin({})(connection, "protocol", 5)
            finally:
                connection.close()

    with pytest.raises(replay.ReplayError, match="SASL mechanism SCRAM-SHA-256"):
        asyncio.run(log_in())


@pytest.mark.parametrize("cancel_count", [1, 2])
def test_run_cancelled_during_failing_cleanup_logs_kill_command(monkeypatch, caplog, cancel_count):
    plan = replay.make_plan(build_session_from_calls(REGISTER), replay.Options(speed=math.inf))

    async def cancel_run():
        async def fail_kill(_):
            for _ in range(cancel_count):
                task.cancel()
                await asyncio.sleep(0.01)
            raise replay.ReplayError("no ResourceManager")

        monkeypatch.setattr(ClusterClient, "kill_application", fail_kill)
        async with recorded_target(plan) as target:
            task = asyncio.create_task(replay.run(plan, target))
            await asyncio.wait([task])
        return task.cancelled()

    assert asyncio.run(cancel_run())
    assert caplog.text.count("yarn application -kill application_") == 1


@pytest.mark.needs("jdk17", "mvn")
def test_interrupt_rm_is_gone_prints_kill_command(fresh_cluster, tmp_path):
    cluster = fresh_cluster("3.4.2")
    (tmp_path / "long.jsonl").write_text(format_session(REGISTER, build_allocate(500)))
    arguments = [*COMMAND, "replay", tmp_path / "long.jsonl", "--target", cluster.rm]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as process:
        cluster.wait_for_log("rm", "from LAUNCHED to RUNNING")
        (application,) = wait_for(cluster.running_applications, "the application")
        cluster.kill("rm")
        process.send_signal(signal.SIGTERM)
        warning = process.communicate()[1]
    assert (process.returncode, warning.count("\n")) == (130, 1)
    assert warning.startswith("Warning: ")
    assert f"`yarn application -kill {application}`" in warning
