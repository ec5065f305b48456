"""No recorded value that could touch the target's files or other applications is sent."""

import json
import math
import re
import subprocess

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tests.lab import wait_for
from tests.replay.helpers import (
    FINISH,
    REGISTER,
    build_allocate,
    build_ask,
    build_session_from_calls,
    build_start,
    format_session,
    make_container_id,
    replay_at_max_speed,
)
from tests.support import run
from yarnsniff.replay import Options, loads, replay
from yarnsniff.replay.planning.allowlist import (
    KEEP,
    POLICIES,
    UNPACK_PATTERN,
    filter_fields,
    sanitize_file_name,
    sanitize_link_name,
)
from yarnsniff.replay.planning.dialect_support import SUPPORT_BY_DIALECT
from yarnsniff.replay.rpc.connection import RpcConnection
from yarnsniff.replay.session.model import get_session_methods, get_settings_type, is_session_method

GRANTED = (REGISTER, build_allocate(ask=[build_ask(1)]), build_allocate(granted=[2]))
FOREIGN = "container_1600000000000_0001_01_000002"


def build_resource(name="data.txt"):
    url = {"scheme": "hdfs", "file": f"/data/{name}"}
    return {"resource": url, "size": 1, "timestamp": 1, "type": "FILE", "visibility": "PRIVATE"}


def build_localization(*downloads):
    """Return the calls that localize and run one container. A download is (link, resource, status fields)."""
    request = {"localizer_id": make_container_id(2)}
    entries = [{"key": link, "value": resource} for link, resource, _ in downloads]
    specs = [
        {"resource": resource, "destination_directory": {"file": f"/assigned/{index}"}}
        for index, (_, resource, _) in enumerate(downloads)
    ]
    statuses = [
        {"resource": resource, "status": "FETCH_SUCCESS"} | fields for _, resource, fields in downloads
    ]
    return [
        *GRANTED,
        build_start(2, localResources=entries),
        {"method": "heartbeat", "request": request, "response": {"action": "LIVE", "resources": specs}},
        {"method": "heartbeat", "request": request | {"resources": statuses}, "response": {"action": "LIVE"}},
        build_allocate(exit_statuses={2: 0}),
        FINISH,
    ]


def build_fetch_status(path):
    return {"localPath": {"scheme": "file", "port": -1, "file": str(path)}, "localSize": 1 << 40}


@pytest.fixture
def capture_requests(monkeypatch):
    """Return a function that replays a session on its recording and returns the requests, by method."""

    def capture(session):
        requests, call = {}, RpcConnection.call

        async def record_call(connection, protocol, method, body, timeout):
            fields = get_session_methods("v9")[method].request_type.to_dict(body, True)
            requests.setdefault(method, []).append(fields)
            return await call(connection, protocol, method, body, timeout)

        monkeypatch.setattr(RpcConnection, "call", record_call)
        replay(session, "recorded", Options(speed=math.inf, timeout=5))
        return requests

    return capture


def test_policies_every_replayed_schema_field_has_one():
    pending = [
        operation.request_type.descriptor
        for dialect in SUPPORT_BY_DIALECT.values()
        for era in dialect.eras
        for method, operation in get_session_methods(era).items()
        if method == "submitApplication"
        or (is_session_method(era, method) and operation.role == "rm")
        or (dialect.supports_node_calls and operation.role in ("node", "localizer"))
    ]
    visited, unclassified, unchecked_text = set(), set(), set()
    while pending:
        message = pending.pop()
        visited.add(message)
        for field in message.fields:
            policy = POLICIES.get(message.name, {}).get(field.name)
            if policy is None:
                unclassified.add(field.full_name)
            elif policy is KEEP and field.type in (field.TYPE_STRING, field.TYPE_BYTES):
                unchecked_text.add(field.full_name)
            elif policy is KEEP and field.message_type and field.message_type not in visited:
                pending.append(field.message_type)
    assert (unclassified, unchecked_text) == (set(), set())
    assert {message.name for message in visited} == POLICIES.keys()


def test_replay_hostile_fields_none_is_sent(capture_requests):
    unknown = {"99": "UExBTlRFRA=="}
    url = {"scheme": "PLANTED", "userInfo": "PLANTED", "host": "PLANTED", "file": "/PLANTED/a"} | unknown
    resource = build_resource() | {"resource": url, "should_be_uploaded_to_shared_cache": True} | unknown
    context = unknown | {
        "localResources": [{"key": "a", "value": resource} | unknown],
        "command": ["PLANTED"],
        "environment": [{"key": "PLANTED", "value": "PLANTED"}, {"key": "PLANTED"}],
        "application_ACLs": [{"accessType": "APPACCESS_MODIFY_APP", "acl": "PLANTED"}],
        "service_data": [{"key": "shuffle", "value": unknown["99"]}],
        **dict.fromkeys(("tokens", "tokens_conf"), unknown["99"]),
    }
    status = {"localPath": url, "localSize": 1 << 40, "exception": {"class_name": "PLANTED"}} | unknown
    calls = build_localization(("a", resource, status))
    calls[0] = REGISTER | {"request": {"host": "PLANTED", "tracking_url": "PLANTED"} | unknown}
    calls[1] = build_allocate(ask=[build_ask(1) | unknown], tracking_url="PLANTED")
    calls[3] = build_start(2, **context)
    calls[-1] = FINISH | {"request": {"tracking_url": "PLANTED", "diagnostics": "\x1b[2J"}}
    calls[-2:-2] = [
        {"method": method, "request": {"container_id": make_container_id(2)} | request, "status": "SUCCESS"}
        for method, request in (
            ("localize", {"local_resources": context["localResources"]}),
            ("reInitializeContainer", {"container_launch_context": context}),
            ("signalToContainer", unknown),
        )
    ]
    header = {"user": "alice", "settings": {"priority": {"priority": 1} | unknown}}
    source = format_session(*calls).replace('"user": "alice"', json.dumps(header)[1:-1])

    requests = capture_requests(loads(source.encode()))

    assert requests.keys() >= {call["method"] for call in calls}
    hostile = rf'PLANTED|"99"|{unknown["99"]}|shared_cache|u001b|{1 << 40}'
    assert re.findall(hostile, json.dumps(requests)) == []


def test_local_path_assigned_directory_is_used(capture_requests):
    calls = build_localization(("a", build_resource(), build_fetch_status("/recorded/10/data.txt")))
    heartbeats = capture_requests(build_session_from_calls(*calls))["heartbeat"]
    assert heartbeats[-1]["resources"][0]["localPath"]["file"] == "/assigned/0/data.txt"


@pytest.mark.parametrize(
    ("method", "request_fields"),
    [
        ("signalToContainer", {"container_id": FOREIGN, "command": "FORCEFUL_SHUTDOWN"}),
        ("stopContainers", {"container_id": [FOREIGN]}),
        ("restartContainer", {"container_id": FOREIGN}),
        ("heartbeat", {"localizer_id": FOREIGN}),
    ],
)
def test_foreign_container_id_any_method_names_no_real_attempt(capture_requests, method, request_fields):
    call = {"method": method, "request": request_fields, "status": "SUCCESS"}
    sent = json.dumps(capture_requests(build_session_from_calls(*GRANTED, build_start(2), call))[method][0])
    assert "1600000000000" in sent
    assert "900001" in sent


@pytest.mark.parametrize("user", ["..", "$(id)", 'a"b', "-rf", "a b"])
def test_user_unsafe_name_is_not_sent(monkeypatch, user):
    users, send_context = [], RpcConnection.send_context
    monkeypatch.setenv("LOGNAME", "operator")
    monkeypatch.setattr(
        RpcConnection,
        "send_context",
        lambda connection, context: (users.append(context.user), send_context(connection, context)),
    )
    replay(loads(format_session(REGISTER).replace('"alice"', json.dumps(user)).encode()), "recorded")
    assert set(users) - {None} == {"operator"}


@given(st.text(st.sampled_from('a./ $`"\\\n-:;*(){}%'), min_size=1, max_size=8))
@example("a b/c")
@example("a/../../b")
def test_link_name_any_text_is_inert_in_bash_and_stays_inside(name):
    link = sanitize_link_name(name)
    assert not {"..", "."} & set(link.split("/"))
    assert link.startswith("/dev/null/") or link[0] != "/"
    assert not (link.startswith("-") and ".." in link)  # `ln -t..` links in the parent directory
    parent = link.rpartition("/")[0]
    assert not {"$", "`"} & set(link)
    assert re.fullmatch(r"[\w./-]*", parent)  # `mkdir -p` gets it unquoted
    assert subprocess.check_output(["bash", "-c", f'printf %s "{link}"'], text=True) == link


def test_sanitize_file_name_tar_archive_has_no_space():
    assert " " not in sanitize_file_name("a --use-compress-program reboot b.TAR")
    assert sanitize_file_name("a b.txt") == "a b.txt"


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("(?:classes/|lib/).*", "(?:classes/|lib/).*"),
        ("(", "("),
        ("(|)" * 40 + "y", ".*"),
        ("((){9999}){9999}", ".*"),
    ],
)
def test_unpack_pattern_unbounded_backtracking_is_replaced(pattern, expected):
    assert UNPACK_PATTERN.convert(pattern) == expected


def test_filter_fields_settings_select_no_other_user_or_class():
    scheduler_class = (
        "org.apache.hadoop.yarn.server.resourcemanager.scheduler.placement.LocalityAppPlacementAllocator"
    )
    properties = [{"key": "a", "value": scheduler_class}, {"key": "b", "value": "com.acme.Loader"}]
    settings = {"applicationTags": ["etl", "userid=root"], "application_scheduling_properties": properties}
    assert filter_fields(get_settings_type("v9").descriptor, settings) == {
        "applicationTags": ["etl", "withheld"],
        "application_scheduling_properties": [properties[0], {"key": "", "value": ""}],
    }


def test_dry_run_withheld_fields_are_listed(tmp_path):
    calls = build_localization(("../a", build_resource(), build_fetch_status("/x/10/a") | {"99": 1}))
    (tmp_path / "a.jsonl").write_text(format_session(*calls))
    plan = run("replay", tmp_path / "a.jsonl", "--dry-run").stdout
    assert re.search(r"localResources\.key +line 5 +replaced by a safe name", plan)
    assert re.search(r"resources\.localPath +line 7 +replaced by the path that the node assigned", plan)
    assert re.search(r"resources\.99 +line 7 +dropped", plan)
    heartbeat = run("replay", tmp_path / "a.jsonl", "--dry-run", "--json").stdout.splitlines()[5]
    assert json.loads(heartbeat)["withheld_fields"]["resources.99"] == "dropped"


@pytest.mark.needs("jdk17", "mvn")
def test_replay_real_node_evicts_cache_named_files_survive(fresh_cluster, tmp_path, subtests):
    cache = "yarn.nodemanager.localizer.cache"
    properties = {f"{cache}.target-size-mb": 0, f"{cache}.cleanup.interval-ms": 500}
    cluster = fresh_cluster("3.4.2", properties=properties)
    tmp_path.chmod(0o777)

    with subtests.test("localPath"):
        # The node assigns one resource to its own localizer, and the other to the replay.
        files = [tmp_path / "filecache" / number / "data.txt" for number in ("10", "11")]
        for file in files:
            file.parent.mkdir(parents=True)
            file.write_text("original")
        downloads = [(f"l{n}", build_resource(n), build_fetch_status(file)) for n, file in enumerate(files)]
        assert replay_at_max_speed(
            build_session_from_calls(*build_localization(*downloads)), cluster
        ).verdict.same
        wait_for(lambda: cluster.log("nm1").count("from localized cache") == 2, "both evictions")
        # Deletion is asynchronous; running another container outlasts the queued tasks.
        replay_at_max_speed(
            build_session_from_calls(*GRANTED, build_start(2), build_allocate(exit_statuses={2: 0}), FINISH),
            cluster,
        )
        assert [file.exists() for file in files] == [True, True]

    with subtests.test("link names"):
        victim, marker = tmp_path / "victim", tmp_path / "marker"
        victim.write_text("original")
        downloads = [
            ("../" * 20 + str(victim), build_resource("a"), build_fetch_status(tmp_path / "a")),
            (f"a$(touch {marker})/b", build_resource("b"), build_fetch_status(tmp_path / "b")),
        ]
        result = replay_at_max_speed(build_session_from_calls(*build_localization(*downloads)), cluster)
        assert (victim.is_symlink(), marker.exists(), result.verdict.same) == (False, False, True)

    with subtests.test("file name"):
        name = 'unbalanced"quote'
        download = ("a", build_resource(name), build_fetch_status(tmp_path / name))
        assert replay_at_max_speed(
            build_session_from_calls(*build_localization(download)), cluster
        ).verdict.same
