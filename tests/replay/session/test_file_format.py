"""Session files: round trips, accepted encodings and error messages."""

import base64
import codecs
import json
import re
import tracemalloc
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
from tests.support import CANARY, CAPTURES, run, truth
from yarnsniff import YarnsniffError
from yarnsniff.replay import anonymize, dumps, extract_all, load, loads, make_plan
from yarnsniff.replay.session.bodies import encode_body
from yarnsniff.replay.session.model import get_session_methods
from yarnsniff.replay.session.scrubber import SecretScrubber
from yarnsniff.schema.masking.known import KnownSecrets

SHELL = "3.4.2-shell.pcap"
OPERATIONS = get_session_methods("v9")


def iter_secrets(value):
    if isinstance(value, list):
        for item in value:
            yield from iter_secrets(item)
    elif isinstance(value, dict):
        for name, item in value.items():
            if name in ("password", "tokens", "bytes", "client_to_am_token_master_key") and item:
                yield item
            yield from iter_secrets(item)


@pytest.mark.parametrize("name", [SHELL, "3.4.2-failures.pcap", "3.4.2-mapreduce.pcap", "2.2.0-jobs.pcap"])
def test_dumps_extracted_session_round_trips_without_secrets(name):
    secrets = {CANARY, *iter_secrets(truth(CAPTURES / name))}
    assert len(secrets) > 5
    for session in extract_all(yarnsniff.read(CAPTURES / name)):
        written = dumps(session)
        assert loads(written) == session
        assert not [secret for secret in secrets if secret.encode() in written]


@pytest.mark.parametrize("name", ["0.23.1-v5", "2.0.2-v7", "2.0.5-v8"])
def test_dumps_legacy_dialect_round_trips(name):
    session = load_recorded_session(f"legacy/{name}.pcap", "1")
    assert loads(dumps(session)) == session
    assert b"alice" not in dumps(anonymize(session))


def test_encode_body_loaded_requests_equal_hadoop_reference():
    calls = [call["request"] for call in truth(CAPTURES / SHELL) if call["method"] == "allocate"]
    request_type = OPERATIONS["allocate"].request_type
    steps = [step for step in loads(dumps(load_recorded_session(SHELL))).steps if step.method == "allocate"]
    assert [encode_body(request_type, step.request) for step in steps] == list(
        map(request_type.from_dict, calls)
    )


def test_mask_body_unknown_and_malformed_fields_round_trip():
    request_type = OPERATIONS["allocate"].request_type
    fields = {
        "ask": [{"num_containers": -1, "execution_type_request": {"execution_type": 9}, "77": 5}],
        "release": [{"id": 3}],
        "99": base64.b64encode(b"vendor hint").decode(),
    }
    body = request_type.from_dict(fields)
    step = build_session_from_calls(
        {"method": "allocate", "request": SecretScrubber(KnownSecrets()).mask_body(request_type, body)}
    ).steps[0]
    assert encode_body(request_type, step.request) == body


def test_mask_body_possible_secrets_are_masked():
    secrets, key = KnownSecrets(), base64.b64encode(bytes(range(200, 220))).decode()
    start_type, response_type = (
        OPERATIONS["startContainers"].request_type,
        OPERATIONS["allocate"].response_type,
    )
    context = {"environment": [{"key": "DB", "value": "plumtree"}], "command": ["run --x hunter-2222"]}
    secrets.add_body_secrets(
        start_type, start_type.from_dict({"start_container_request": [{"container_launch_context": context}]})
    )
    diagnostics = "no plumtree or hunter-2222 here\nLast 4096 bytes of stderr :\nanything"
    body = response_type.from_dict(
        {"completed_container_statuses": [{"diagnostics": diagnostics}], "99": key}
    )
    assert SecretScrubber(secrets).mask_body(response_type, body) == {
        "completed_container_statuses": [
            {"diagnostics": "no <masked> or <masked> here\nLast 4096 bytes of stderr :\n<masked>"}
        ],
        "99": base64.b64encode(bytes(20)).decode(),
    }


@pytest.mark.parametrize(
    "serialize",
    [
        lambda lines: "\r\n".join(lines).encode("utf-8-sig"),
        lambda lines: "\n\n  \n".join(["", *lines, ""]).encode(),
        lambda lines: "\r\n".join(lines).encode("utf-16"),
        lambda lines: "\n# a comment\n".join(lines).encode(),
        lambda lines: "\n".join(json.dumps(json.loads(line), indent=2) for line in lines).encode(),
    ],
)
def test_loads_editor_encodings_and_layouts_give_same_session(serialize):
    assert loads(
        serialize(dumps(load_recorded_session(SHELL)).decode().splitlines())
    ) == load_recorded_session(SHELL)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"method": "alocate"}', "method: alocate is not a method .* did you mean allocate"),
        ('{"method": "submitApplication"}', "method: submitApplication is not a method"),
        ('{"method": "allocate", "requests": {}}', "requests: unknown key; did you mean request"),
        ('{"method": "allocate", "at": "1"}', "at: expected a number"),
        ('{"method": "allocate", "at": NaN}', "at: expected seconds"),
        ('{"method": "allocate", "at": 1, "at": 2}', "at: duplicate key"),
        ('{"method": "allocate", "status": "OK"}', "status: OK is not one of"),
        (
            '{"method": "allocate", "request": {"ask": [{"num_containers": "2"}]}}',
            r"request.ask\[0\].num_con",
        ),
        (
            '{"method": "allocate", "request": {"release": ["c7"]}}',
            r"request.release\[0\]: 'c7' is not an id",
        ),
        ('{"method": "allocate", "request": {"release": [7]}}', r"request.release\[0\]: expected an object"),
        (
            '{"method": "allocate", "response": {"nm_tokens": [{"token": 1}]}}',
            r"response.nm_tokens\[0\].token",
        ),
        ('{"method": "allocate", "request": {}', "not valid JSON: a } or ] is missing"),
        ('{"method": "allocate",, }', "not valid JSON"),
        ('{"method": "allocate", "status": "SUCCESS", "error": "x"}', "error: contradicts status SUCCESS"),
        ('{"method": "allocate", "status": "NO_RESPONSE", "exception": "X"}', "exception: contradicts"),
        (
            '{"method": "allocate", "status": "ERROR", "response": {"response_id": 1}}',
            "response: contradicts",
        ),
        ('{"method": "allocate", "exception": "X", "response": {"response_id": 1}}', "response: contradicts"),
        ('{"method": "allocate", "garbled": true, "request": {"response_id": 1}}', "request: contradicts"),
    ],
)
def test_loads_invalid_record_reports_line_and_field(line, message):
    with pytest.raises(YarnsniffError, match=f"^s.jsonl, line 4: {message}"):
        loads(f"{format_session(REGISTER)}\n\n{line}\n{json.dumps(REGISTER)}".encode(), "s.jsonl")


def test_load_exception_with_success_reports_its_line():
    with pytest.raises(YarnsniffError, match="line 3: exception: contradicts status SUCCESS"):
        load(CAPTURES / "regressions/exception-with-success.jsonl")


def test_loads_error_alone_implies_status_error():
    assert (
        build_session_from_calls({"method": "allocate", "error": "refused"}).steps[0].answer.status == "ERROR"
    )


@pytest.mark.parametrize("prefix", [b"", codecs.BOM_UTF8])
def test_loads_windows_1252_names_the_line_and_encoding(prefix):
    data = prefix + format_session(REGISTER).replace("edge", "caf\xe9").encode("cp1252")
    with pytest.raises(YarnsniffError, match=r"line 2: byte 0xE9 is not valid UTF-8.*Windows-1252"):
        loads(data)


def test_loads_dialect_as_number_is_accepted():
    session = loads(b'{"yarnsniff_session": 1, "dialect": 9}\n{"method": "allocate"}')
    assert make_plan(session).session.dialect == "9"


def test_loads_version_as_text_names_the_expected_type():
    with pytest.raises(YarnsniffError, match="yarnsniff_session: expected an integer"):
        loads(b'{"yarnsniff_session": "1"}')


def test_dumps_peak_memory_is_proportional_to_the_output():
    session = build_session_from_calls(REGISTER)
    session = replace(session, steps=session.steps * 5000)
    tracemalloc.start()
    size = len(dumps(session))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 3 * size


def test_loads_later_version_is_rejected():
    with pytest.raises(YarnsniffError, match="reads version 1, not 2"):
        loads(b'{"yarnsniff_session": 2}')


@pytest.mark.parametrize("app", ["2", "3", "4", "6"])
def test_anonymize_recorded_session_has_no_original_name(app):
    written = dumps(anonymize(load_recorded_session("3.4.2-failures.pcap", app)))
    assert not re.findall(rb"alice|lab\.example|nm1|10\.9\.0|m-fail|yarn-lab|present\.txt|exits-3", written)
    assert loads(written).user == "user1"


def test_anonymize_repeated_names_keep_aliases_and_punctuation():
    url = {"scheme": "hdfs", "host": "nn.corp.net", "file": "/user/alice/export-10:30.csv"}
    status = {
        "container_id": make_container_id(2),
        "diagnostics": "alice@CORP.NET lost w1.corp.net/10.1.2.3 in finance",
    }
    session = build_session_from_calls(
        build_allocate(ask=[build_ask(1, "w1.corp.net"), build_ask(1, "/dc1"), build_ask(1)]),
        build_start(2, localResources=[{"key": "in", "value": {"resource": url}}]),
        {"method": "allocate", "response": {"completed_container_statuses": [status]}},
    )
    written = dumps(anonymize(replace(session, queue="root.finance"))).decode()
    assert re.findall(r'"resource_name":"(.*?)"', written) == ["host1.example", "/rack1", "*"]
    assert re.search(r'"file":"/user/user1/name\d-10:30.csv"', written)
    assert re.search(r'"user1@EXAMPLE lost host1.example/host[2-9].example in queue1"', written), written


def test_extract_command_selects_session_and_protects_files(tmp_path):
    capture, output = CAPTURES / "3.4.2-failures.pcap", tmp_path / "s.jsonl"
    ambiguous_result = run("extract", capture, "-o", output)
    assert (ambiguous_result.returncode, output.exists()) == (2, False)
    assert "there are 5 sessions; choose one with --app" in ambiguous_result.stderr
    assert run("extract", capture, "--app", "application_1799095334960_0004", "-o", output).returncode == 0
    assert loads(output.read_bytes()) == load_recorded_session(capture.name, "4")
    assert "would be overwritten" in run("extract", output, "--anonymize", "-o", output).stderr
    assert CANARY in run("extract", CAPTURES / SHELL, "--keep-commands").stdout


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_loads_records_across_blocks_keep_values_and_lines(monkeypatch, encoding):
    monkeypatch.setattr("yarnsniff.replay.session.file_format._BLOCK_SIZE", 8)
    record = '# {comment\r\n{"method": "allocate",\r\n\r\n "note": "äöü äöü äöü"}\r\n'
    text = '{"yarnsniff_session": 1}\r\n' + record * 9
    steps = loads(text.encode(encoding)).steps
    assert [(step.line, step.note) for step in steps] == [(line, "äöü äöü äöü") for line in range(3, 39, 4)]
    with pytest.raises(YarnsniffError, match="line 39: not valid JSON: Expecting value"):
        loads(f'{text}{{"method":\n x}}'.encode(encoding))
