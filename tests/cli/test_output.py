import shutil

import pytest

from tests.support import CAPTURES, run

INCIDENT = CAPTURES / "incidents" / "response-id-ahead.pcap"


@pytest.mark.parametrize(
    "arguments",
    [
        "diagnose --html",
        "extract -o",
        "replay --target recorded --junit",
        "serve --listen 127.0.0.1:0 --token-file",
    ],
)
def test_output_option_followed_by_wildcard_does_not_overwrite_capture(tmp_path, arguments):
    first = shutil.copyfile(INCIDENT, tmp_path / "a.pcap")
    result = run(*arguments.split(), first, INCIDENT, timeout=60)
    assert result.returncode == 2
    assert result.stderr == f"Error: {first}: it is a capture, and would be overwritten; name a new file\n"
    assert first.read_bytes() == INCIDENT.read_bytes()


@pytest.mark.parametrize("arguments", ["diagnose --html", "extract -o"])
def test_output_option_replaces_earlier_output(tmp_path, arguments):
    output = tmp_path / "out"
    run(*arguments.split(), output, CAPTURES / "incidents" / "nm-exit-null-resource-url.pcap")
    earlier = output.read_bytes()
    assert run(*arguments.split(), output, INCIDENT).returncode < 2
    assert output.read_bytes() != earlier


@pytest.mark.parametrize(
    "arguments", ["diagnose --html", "export --pcapng", "serve --listen 127.0.0.1:0 --token-file"]
)
def test_output_option_does_not_overwrite_session_file(tmp_path, arguments):
    session = tmp_path / "a.jsonl"
    run("extract", INCIDENT, "-o", session)
    content = session.read_bytes()
    result = run(*arguments.split(), session, INCIDENT, timeout=60)
    assert (result.returncode, session.read_bytes()) == (2, content)
    assert "it is a session file" in result.stderr
