import shutil
import subprocess

import pytest

from tests.export.helpers import build_busy_files, write_files
from tests.support import CANARY, CAPTURES, COMMAND, comparable, json_lines, run, truth

SHELL = CAPTURES / "3.4.2-shell.pcap"
FAILURES, PRIVACY = CAPTURES / "3.4.2-failures.pcap", CAPTURES / "3.4.2-kerberos-privacy.pcap"


def test_export_to_pipe_equals_export_to_file(tmp_path):
    path = tmp_path / "out.pcapng"
    result = run("export", "--pcapng", path, "--method", "submitApplication", SHELL)
    assert (result.returncode, result.stdout) == (0, "")
    assert "1 selected\n" in result.stderr
    assert "Wrote 1 call in " in result.stderr
    command = [*COMMAND, "export", "--pcapng", "-", "--method", "submitApplication", "-"]
    assert subprocess.run(command, input=SHELL.read_bytes(), capture_output=True).stdout == path.read_bytes()
    output = run("read", "--json", "--show-secrets", path).stdout
    assert [call["method"] for call in json_lines(output)] == ["submitApplication"]
    assert CANARY not in output


def test_export_with_secrets_replaces_earlier_export_with_private_file(tmp_path):
    path = tmp_path / "out.pcapng"
    run("export", "--pcapng", path, SHELL)
    assert run("export", "--pcapng", path, "--show-secrets", SHELL).returncode == 0
    assert path.stat().st_mode & 0o777 == 0o600
    output = json_lines(run("read", "--json", "--show-secrets", path).stdout)
    assert comparable(output) == comparable(truth(SHELL))


def test_export_encrypted_messages_are_counted_as_omitted(tmp_path):
    result = run("export", "--pcapng", tmp_path / "out", CAPTURES / "3.4.2-kerberos-privacy.pcap")
    assert "Omitted:" in result.stderr
    assert "123  messages that are encrypted, and so cannot be sanitized" in result.stderr


@pytest.mark.parametrize(
    ("capture", "cause"), [("a.pcap", "an input"), (".", "an input"), ("-", "an input"), (SHELL, "a capture")]
)
def test_export_over_capture_is_refused(tmp_path, capture, cause):
    path = shutil.copy(SHELL, tmp_path / "a.pcap")
    with path.open("rb") as stdin:
        result = run("export", "--pcapng", "a.pcap", capture, cwd=tmp_path, stdin=stdin)
    assert result.returncode == 2
    assert result.stderr.startswith(f"Error: a.pcap: it is {cause}, and would be overwritten")
    assert path.read_bytes() == SHELL.read_bytes()


def test_export_failure_leaves_output_unchanged(tmp_path):
    (tmp_path / "out").write_text("before")
    (tmp_path / "notes").write_text("not a capture")
    result = run("export", "--pcapng", "out", "notes", cwd=tmp_path)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert (tmp_path / "out").read_text() == "before"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["notes", "out"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "either --pcapng FILE or --parquet FILE"), (["--pcapng", "no/out"], "no/out: No such file")],
)
def test_export_invalid_arguments_exit_2(tmp_path, arguments, message):
    result = run("export", *arguments, SHELL, cwd=tmp_path)
    assert result.returncode == 2
    assert message in result.stderr


@pytest.fixture(scope="module")
def busy_directory(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("busy"), build_busy_files())


def export_to_pipe(format_option, jobs, *arguments, **options):
    command = [*COMMAND, "export", format_option, "-", "--jobs", str(jobs), *arguments]
    result = subprocess.run(command, capture_output=True, check=True, **options)
    return result.stdout, result.stderr


@pytest.mark.parametrize("format_option", ["--pcapng", "--parquet"])
def test_export_of_several_batches_is_identical_for_any_jobs(format_option, busy_directory):
    assert export_to_pipe(format_option, 3, busy_directory) == export_to_pipe(
        format_option, 1, busy_directory
    )


def test_export_pcapng_masks_secret_of_other_shard(busy_directory):
    data, _ = export_to_pipe("--pcapng", 16, busy_directory)
    assert b"no queue named *" in data
    assert CANARY.encode() not in data


@pytest.mark.parametrize("format_option", ["--pcapng", "--parquet"])
@pytest.mark.parametrize(
    "arguments",
    [
        ["--errors", FAILURES],
        ["--errors", "-"],  # standard input and a legacy dialect each need replicas
        ["--show-secrets", "--keytab", PRIVACY.with_suffix(".yarn.keytab"), PRIVACY],
        [min(CAPTURES.glob("legacy/*.pcap*"))],
    ],
    ids=["filter", "stdin", "keytab", "legacy"],
)
def test_export_is_identical_for_any_jobs(format_option, arguments):
    outputs = []
    for jobs in (1, 3):
        with FAILURES.open("rb") as stdin:
            outputs.append(export_to_pipe(format_option, jobs, *arguments, stdin=stdin))
    assert outputs[0] == outputs[1]
