"""`extract` and `minimize`: session files as input, truncated captures, and `--app`."""

import json
import math
import stat
import struct
import subprocess
from base64 import b64encode
from dataclasses import replace

import pytest

import yarnsniff
from tests.replay.helpers import (
    REGISTER,
    build_allocate,
    build_ask,
    build_session_from_calls,
    build_start,
    format_session,
    load_recorded_session,
    make_container_id,
)
from tests.support import CANARY, CAPTURES, COMMAND, run
from yarnsniff.replay import Options, Target, anonymize, dumps, extract, extract_all, load, loads, make_plan
from yarnsniff.replay.reduction import Goal, Minimizer
from yarnsniff.replay.reduction.slicer import SessionSlicer

SHELL, FAILURES = CAPTURES / "3.4.2-shell.pcap", CAPTURES / "3.4.2-failures.pcap"
KEY = b64encode(b"Zq-key-material-\xff\xfe\xfd\xfc").decode()


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def make_session_with_secrets():
    """Every secret in it begins with Zq, or is KEY."""
    url = {"scheme": "s3a", "userInfo": "key:ZqUrl9Secret", "host": "bucket", "file": "/a.jar"}
    launch = build_start(
        2,
        command=["run --password ZqArg7secret"],
        environment=[{"key": "DB", "value": "ZqEnv8secret"}],
        service_data=[{"key": "mapreduce_shuffle", "value": KEY}],
        localResources=[{"key": "a.jar", "value": {"resource": url}}],
        tokens=KEY,
        tokens_conf=KEY,
        **{"77": KEY},
    )
    status = {
        "container_id": make_container_id(2),
        "exit_status": -107,  # not a program's, so the report quotes it as reproduced
        "diagnostics": "cannot log in with ZqEnv8secret",
    }
    session = build_session_from_calls(
        REGISTER | {"response": {"client_to_am_token_master_key": KEY}},
        build_allocate(ask=[build_ask(1)], granted=[2]),
        launch | {"note": "the login ZqArg7secret is stale"},
        {"method": "allocate", "response": {"completed_container_statuses": [status]}},
        {"method": "allocate", "exception": "YarnException", "error": "failed: password=ZqError5secret"},
    )
    return replace(session, note="see jdbc:mysql://db/x?password=ZqNote4secret")


def make_minimizer(session, **options):
    return Minimizer(
        session, Target.at("127.0.0.1:1"), Options(speed=math.inf, **options), Goal(check="true")
    )


def test_extract_file_with_commands_masks_them_unless_kept(tmp_path):
    kept, masked, kept_again = (tmp_path / f"{name}.jsonl" for name in "abc")
    run("extract", SHELL, "--keep-commands", "-o", kept)
    run("extract", kept, "-o", masked)
    run("extract", kept, "--keep-commands", "-o", kept_again)
    assert CANARY in kept.read_text()
    assert CANARY not in masked.read_text()
    assert load(masked).steps == load_recorded_session(SHELL.name).steps
    assert load(kept_again).steps == load(kept).steps
    assert (get_mode(kept), get_mode(kept_again)) == (0o600, 0o600)


def test_extract_keep_commands_redirected_stdout_has_mode_0600(tmp_path):
    path = tmp_path / "a.jsonl"
    with path.open("wb") as file:
        path.chmod(0o644)
        subprocess.run([*COMMAND, "extract", SHELL, "--keep-commands"], stdout=file, check=True)
    assert get_mode(path) == 0o600


@pytest.mark.parametrize(
    "transform",
    [extract, anonymize, lambda session: make_minimizer(session).original.session],
    ids=["extract", "anonymize", "minimize"],
)
def test_python_api_edited_session_has_no_secret(transform):
    session = make_session_with_secrets()
    written = dumps(transform(session)).decode()
    assert "Zq" not in written
    assert KEY not in written
    assert len(loads(written.encode()).steps) == len(session.steps)


def test_replay_edited_file_report_has_no_secret(tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_bytes(dumps(make_session_with_secrets()))
    report = run("replay", "--target", "recorded", "--speed", "max", "--json", path).stdout
    assert "cannot log in with <masked>" in report
    assert "Zq" not in report


def test_minimizer_real_commands_keeps_only_commands_and_environment():
    written = dumps(make_minimizer(make_session_with_secrets(), real_commands=True).original.session).decode()
    assert (written.count("ZqArg7secret"), written.count("ZqEnv8secret"), written.count("Zq")) == (1, 1, 2)


@pytest.mark.parametrize("name", ["3.4.2-failures.pcap", "3.4.2-mapreduce.pcap", "legacy/2.0.2-v7.pcap"])
def test_extract_extracted_session_is_unchanged(name):
    for session in extract_all(yarnsniff.read(CAPTURES / name)):
        assert extract(loads(dumps(session))) == session


def test_extract_edited_session_keeps_unknown_and_malformed_fields():
    request = {
        "progress": 0.1,
        "ask": [{"num_containers": -1, "77": [5]}],
        "release": [{"id": 3}],
        "99": "aGk=",
    }
    assert (
        extract(build_session_from_calls({"method": "allocate", "request": request})).steps[0].request
        == request
    )


def test_extract_notes_are_kept(tmp_path):
    path = tmp_path / "a.jsonl"
    header = json.dumps({"yarnsniff_session": 1, "user": "alice", "note": "seen twice by alice"})
    path.write_text(f"{header}\n{json.dumps(REGISTER | {'note': 'the first call of alice'})}")
    for options, user in (([], "alice"), (["--anonymize"], "user1")):
        session = loads(run("extract", path, *options).stdout.encode())
        assert (session.note, session.steps[0].note) == (f"seen twice by {user}", f"the first call of {user}")


def test_minimizer_notes_of_retained_steps_are_kept():
    session = build_session_from_calls(
        REGISTER | {"note": "first"}, build_allocate() | {"note": "cut"}, build_allocate() | {"note": "last"}
    )
    plan = make_minimizer(replace(session, note="header")).original
    reduced = loads(dumps(SessionSlicer(plan).slice_by_indexes([2])))
    assert [reduced.note, *(step.note for step in reduced.steps)] == ["header", "first", "last"]


def write_truncated_pcap(source, destination, snap_length):
    data = source.read_bytes()
    parts, offset = [data[:24]], 24
    while offset < len(data):
        seconds, fraction, size, original_size = struct.unpack_from("<4I", data, offset)
        packet = data[offset + 16 : offset + 16 + min(size, snap_length)]
        parts += [struct.pack("<4I", seconds, fraction, len(packet), original_size), packet]
        offset += 16 + size
    destination.write_bytes(b"".join(parts))


@pytest.mark.parametrize("snap_length", [96, 150, 180, 220, 256, 400])
@pytest.mark.parametrize("name", ["3.4.2-shell.pcap", "3.4.2-failures.pcap", "legacy/2.0.5-v8.pcap"])
def test_extract_truncated_capture_gives_loadable_session_or_error(tmp_path, name, snap_length):
    path = tmp_path / "truncated.pcap"
    write_truncated_pcap(CAPTURES / name, path, snap_length)
    calls = list(yarnsniff.read(path))
    assert all(session.steps for session in extract_all(calls))
    for app in "123456":
        try:
            session = extract(calls, app)
        except yarnsniff.YarnsniffError:
            continue
        assert loads(dumps(session)) == session


def test_extract_no_complete_request_names_the_snap_length(tmp_path):
    write_truncated_pcap(SHELL, tmp_path / "truncated.pcap", 180)
    result = run("extract", tmp_path / "truncated.pcap")
    assert (result.returncode, result.stdout) == (2, "")
    assert "snap length" in result.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    "app",
    [
        "1799095334960_0004",
        "1799095334960_4",
        " 0004 ",
        "job_1799095334960_0004",
        "container_1799095334960_0004_01_000002",
    ],
)
def test_extract_app_selects_what_read_selects(app):
    expected = "application_1799095334960_0004"
    assert {call.application for call in yarnsniff.read(FAILURES, app=app)} == {expected}
    assert extract(yarnsniff.read(FAILURES), app).application == expected
    assert extract(load_recorded_session(FAILURES.name, "4"), app).application == expected


@pytest.mark.parametrize("value", [2, 77])
def test_replay_enum_as_number_is_planned(tmp_path, value):
    path = tmp_path / "a.jsonl"
    path.write_text((CAPTURES / "regressions/enum-as-number.jsonl").read_text().replace(": 2", f": {value}"))
    result = run("replay", "--dry-run", path)
    assert (result.returncode, result.stderr) == (0, "")
    assert {2: "FAILED", 77: "77"}[value] in result.stdout


def test_make_plan_enum_as_number_equals_its_name():
    def plan_exit(state):
        status = {"container_id": make_container_id(2), "state": state, "exit_status": 3}
        poll = {"method": "getContainerStatuses", "response": {"status": [status]}}
        return make_plan(loads(format_session(build_start(2), poll).encode())).session

    assert plan_exit(3) == plan_exit("C_COMPLETE")
