"""Sessions from before RPC version 9. Expected values come from the truth files and a real RM."""

import re
from base64 import b64decode

import pytest

import yarnsniff
from tests.replay.helpers import (
    ATTEMPT,
    FINISH,
    REGISTER,
    format_session,
    list_differences,
    load_recorded_session,
    make_container_id,
    replay_at_max_speed,
)
from tests.support import CANARY, CAPTURES, json_lines, run, truth
from yarnsniff.analyze.sessions import find_sessions
from yarnsniff.replay import (
    Options,
    ReplayError,
    Target,
    anonymize,
    dumps,
    extract_all,
    loads,
    make_plan,
    replay,
)
from yarnsniff.replay.execution import legacy_cluster
from yarnsniff.replay.planning.planner import SKIP_LEGACY_NODE_CALL

LEGACY = CAPTURES / "legacy"
VERSION_5 = ["0.23.1-v5", "0.23.11-v5", "0.23.1-v5-sasl"]
ALPHA = ["2.0.2-v7", "2.0.5-v8", "2.0.5-v8-sasl"]
AVRO = LEGACY / "mr279-avro-v4.pcap"
AM_METHODS = ("registerApplicationMaster", "allocate", "finishApplicationMaster")
ERAS = {"0.23.1": ("5", "0.23.5"), "2.0.5-alpha": ("8", "2.0.3")}
needs_cluster = pytest.mark.needs("jdk17", "mvn")


def load_first_session(name):
    return load_recorded_session(f"legacy/{name}.pcap", "1")


def build_legacy_session(release, *calls):
    dialect, era = ERAS[release]
    header = f'{{"dialect": "{dialect}", "era": "{era}", '
    return loads((header + format_session(*calls)[1:]).encode())


def allocate(count=None, memory=1024, granted=(), ended=None, **request):
    if count is not None:
        ask = {"priority": {"priority": 1}, "host_name": "*", "capability": {"memory": memory}}
        request["ask"] = [ask | {"num_containers": count}]
    size = {"priority": {"priority": 1}, "resource": {"memory": memory}}
    response = {
        "allocated_containers": [{"id": make_container_id(n), **size} for n in granted],
        "completed_container_statuses": [
            {"container_id": make_container_id(n), "exit_status": code} for n, code in (ended or {}).items()
        ],
    }
    return {"method": "allocate", "request": request, "response": {"AM_response": response}}


def list_granted_application_numbers(name):
    responses = (call["response"] for call in truth(LEGACY / f"{name}.pcap") if call["method"] == "allocate")
    granted = (
        grant["id"]
        for response in responses
        for grant in response["AM_response"].get("allocated_containers", ())
    )
    return [fields["app_attempt_id"]["application_id"]["id"] for fields in granted]


def find_acquired_containers(cluster, application):
    """Return the containers that the RM's log shows as acquired by the AM of `application`."""
    pattern = rf"(container_{application.removeprefix('application_')}_\w+) .* from ALLOCATED to ACQUIRED"
    return set(re.findall(pattern, cluster.log("rm")))


def get_application_status(cluster, application):
    report = cluster.applications()[application]
    return report["state"], report["finalStatus"]


def iter_secrets(value, name=None):
    if isinstance(value, dict):
        if re.fullmatch("App(Master|Client)(Token|Secret)Env", str(value.get("key"))):
            yield value["value"]
        for key, item in value.items():
            yield from iter_secrets(item, key)
    elif isinstance(value, list):
        for item in value:
            yield from iter_secrets(item, name)
    elif name in ("password", "identifier", "container_tokens") and len(b64decode(value)) > 8:
        yield value


@pytest.mark.parametrize("name", VERSION_5 + ALPHA)
def test_extract_legacy_capture_keeps_am_calls_without_secrets(name):
    capture = LEGACY / f"{name}.pcap"
    sessions = extract_all(yarnsniff.read(capture))
    methods = [step.method for session in sessions for step in session.steps if step.method in AM_METHODS]
    assert methods == [call["method"] for call in truth(capture) if call["method"] in AM_METHODS]
    secrets = set(iter_secrets(list(truth(capture))))
    assert secrets or "sasl" not in name
    for session in sessions:
        plain, renamed = dumps(session), dumps(anonymize(session))
        assert loads(plain) == session
        assert not [secret for secret in secrets if secret.encode() in plain + renamed]
        assert not re.findall(rb"alice|node1|10\.23\.|yarn-lab|log-rollup", renamed)
        plan = make_plan(loads(renamed))
        assert len(plan.recorded.state.collect_grants()) == list_granted_application_numbers(name).count(
            int(session.application[-4:])
        )
        assert {call.skip_reason for call in plan.planned_calls if call.role != "rm"} == {
            SKIP_LEGACY_NODE_CALL
        }


def test_sessions_avro_capture_groups_by_application():
    sessions = json_lines(run("sessions", AVRO, "--json").stdout)
    assert [
        (session["application"][-4:], session["name"], session["granted_containers"], session["final_status"])
        for session in sessions
    ] == [
        ("0001", "log-rollup", 3, "SUCCEEDED"),
        ("0002", "stale-input", 0, "KILLED"),
    ]


def test_find_sessions_shared_connection_separates_applications():
    calls = [call for call in yarnsniff.read(LEGACY / "0.23.1-v5.pcap") if call.method in AM_METHODS]
    for call in calls:
        call.connection = calls[0].connection
    assert [(session.application[-4:], session.counters.rm_calls) for session in find_sessions(calls)] == [
        ("0001", 8),
        ("0002", 5),
    ]


def test_make_plan_legacy_localizer_only_raises_error():
    with pytest.raises(ReplayError, match="nothing is left to send: before RPC version 9"):
        make_plan(load_first_session("0.23.1-v5"), Options(only="localizer"))


@needs_cluster
@pytest.mark.parametrize(
    ("release", "name", "app"),
    [
        ("0.23.1", "0.23.1-v5", 1),
        ("0.23.1", "0.23.11-v5", 2),
        *(("2.0.5-alpha", name, 1) for name in ALPHA),
        ("2.0.5-alpha", "2.0.5-v8", 2),
    ],
)
def test_replay_legacy_capture_succeeds_with_recorded_grants(shared_cluster, release, name, app):
    cluster = shared_cluster(release)
    result = run("replay", LEGACY / f"{name}.pcap", "--app", app, "--target", cluster.rm, "--speed=max")
    # Application 1 has a container that exits with -1000, which cannot be replayed before RPC version 9.
    assert result.returncode == (2 if app == 1 else 0), result.stdout + result.stderr
    assert ("INCONCLUSIVE: a recorded failure was not tested" in result.stdout) == (app == 1)
    assert re.search(r"Not sent \(lines .*calls to NodeManagers", result.stdout)
    application = re.search(r" as (application_\w+)", result.stdout)[1]
    placeholder_count = release == "0.23.1"
    assert (
        len(find_acquired_containers(cluster, application))
        == list_granted_application_numbers(name).count(app) + placeholder_count
    )
    assert get_application_status(cluster, application) == ("FINISHED", "SUCCEEDED")
    assert not cluster.running_applications()


@needs_cluster
@pytest.mark.parametrize("release", ERAS)
def test_replay_legacy_releases_and_response_ids_match(shared_cluster, release):
    cluster = shared_cluster(release)
    launch = {"container_id": make_container_id(2), "command": [f"echo {CANARY}"]}
    session = build_legacy_session(
        release,
        REGISTER,
        allocate(2, 3072),
        allocate(memory=3072, granted=[2, 3]),
        {"method": "startContainer", "request": {"container_launch_context": launch}, "status": "SUCCESS"},
        {"method": "allocate", "request": {"response_id": -9}, "response": {"AM_response": {"reboot": True}}},
        allocate(release=[make_container_id(3)]),
        allocate(2, 3072, ended={2: 0, 3: -100}),  # the node has room for these only when both are gone
        allocate(memory=3072, granted=[4, 5]),
    )
    result = replay_at_max_speed(session, cluster, real_commands=True)
    assert list_differences(result) == []
    assert len(result.outcome.container_id_pairs) == 4
    assert result.outcome.state.get_exit(make_container_id(3)).status == -100
    assert get_application_status(cluster, result.outcome.application) == ("KILLED", "KILLED")
    assert CANARY not in cluster.log("nm1") + cluster.log("rm")
    started = set(re.findall(r"(container_\w+) transitioned from NEW", cluster.log("nm1")))
    assert started or release != "0.23.1"  # its placeholder
    assert started.isdisjoint(live_id for _, live_id in result.outcome.container_id_pairs)


@needs_cluster
@pytest.mark.parametrize("release", ERAS)
def test_replay_legacy_wrong_scheduler_port_raises_error(shared_cluster, release):
    cluster = shared_cluster(release)
    with pytest.raises(ReplayError, match=r"cannot reach the RM's scheduler .* see --scheduler-port"):
        replay(build_legacy_session(release, REGISTER), Target.at(cluster.rm, scheduler_port=8031))
    assert not cluster.running_applications()


@needs_cluster
def test_replay_legacy_differences_are_reported(shared_cluster):
    other_attempt_registration = REGISTER | {"request": {"application_attempt_id": ATTEMPT[:-1] + "2"}}
    session = build_legacy_session(
        "2.0.5-alpha", REGISTER, other_attempt_registration, allocate(1), allocate(granted=[2, 3]), FINISH
    )
    assert list_differences(replay_at_max_speed(session, shared_cluster("2.0.5-alpha"))) == [
        ("registerApplicationMaster", "SUCCESS", "ERROR YarnRemoteExceptionPBImpl"),
        ("the ask at priority 1", "2 containers granted", "1 container granted"),
    ]


@needs_cluster
def test_replay_placeholder_am_exit_raises_error(shared_cluster, monkeypatch):
    async def get_wrong_modification_time(*_):
        return 1

    cluster = shared_cluster("0.23.1")
    monkeypatch.setattr(legacy_cluster, "_probe_modification_time", get_wrong_modification_time)
    with pytest.raises(ReplayError, match=r"placeholder AM ended|left the application FAILED"):
        replay_at_max_speed(
            build_legacy_session("0.23.1", REGISTER, allocate(9, 4096), allocate(granted=range(2, 11))),
            cluster,
        )
    assert not cluster.running_applications()


@needs_cluster
@pytest.mark.parametrize(("release", "server_version"), [("0.23.1", 5), ("2.0.5-alpha", 8), ("3.4.2", 9)])
def test_replay_version_mismatch_names_both_versions(shared_cluster, release, server_version):
    cluster = shared_cluster(release)
    before = cluster.applications().keys()
    sessions = {5: "legacy/0.23.1-v5", 7: "legacy/2.0.2-v7", 8: "legacy/2.0.5-v8", 9: "3.4.2-shell"}
    for session_version in sessions.keys() - ({7, 8} if server_version == 8 else {server_version}):
        expected_error = (
            rf"^the session uses RPC version {session_version}, "
            rf"but {cluster.rm} uses version {server_version}$"
        )
        for _ in range(10):  # the server's error races with its close
            with pytest.raises(ReplayError, match=expected_error):
                replay_at_max_speed(load_recorded_session(f"{sessions[session_version]}.pcap", "1"), cluster)
    result = run("replay", AVRO, "--app", "1", "--target", cluster.rm)
    assert result.returncode == 2
    assert re.search(rf"\nError: .* version 4 \(Avro\).* uses version {server_version}\n$", result.stderr)
    assert cluster.applications().keys() == before
