import re
import shutil

import pytest

from tests.support import CANARY, CAPTURES, json_lines, run

FAILURES = CAPTURES / "3.4.2-failures.pcap"
APPLICATION = "application_1799095334960"
# One text for each staged failure, in the order of captures/README.md.
EXPECTED_TEXTS = [
    "does not know application_1700000000000_0042",
    f"{APPLICATION}_0001 requested more than the maximum allocation in submitApplication",
    "missing.jar (FETCH_FAILURE)",
    f"{APPLICATION}_0003 called allocate while it was not registered. Also {APPLICATION}_0006",
    f"vCores:4>. Also {APPLICATION}_0003",
    f"{APPLICATION}_0003 sent a wrong response id",
    f"{APPLICATION}_0003 called allocate after its attempt had ended",
    f"rejected the stale token of {APPLICATION}_0003",
    "could not authenticate to 10.9.0.10:8030",
    "alice is not allowed to impersonate carol",
    "10.9.0.10:8031, which serves another protocol",
    "_0004_01_000002 on nm1.lab.example:44109 exited with status 3",
    f"{APPLICATION}_0003 was killed by alice at 10.9.0.21",
    "the client sent 2 pings",
    "had been serving calls, and then refused",
    "sent RESYNC to nm1.lab.example:44109",
]


def test_diagnose_reports_each_staged_failure_within_72_lines():
    process = run("diagnose", FAILURES)
    assert process.returncode == 1
    assert [text for text in EXPECTED_TEXTS if text not in process.stdout] == []
    assert process.stdout.count("\n") <= 72
    assert CANARY not in process.stdout and "\x1b" not in process.stdout


def test_diagnose_json_is_sorted_by_severity_and_cites_calls_of_read():
    findings = json_lines(run("diagnose", FAILURES, "--json").stdout)
    ranks = []  # of each chain's most severe finding
    for finding in findings:
        rank = ["critical", "error", "warning"].index(finding["severity"])
        ranks.append(min(rank, ranks.pop()) if finding["caused_by"] else rank)
    assert ranks == sorted(ranks) and set(ranks) == {0, 1, 2}
    keys = ("time", "client", "server", "call_id", "method", "status")
    listed = {tuple(call[key] for key in keys) for call in json_lines(run("read", FAILURES, "--json").stdout)}
    cited = {
        tuple(call[key] for key in keys)
        for finding in findings
        for call in finding["calls"]
        if call["method"]
    }
    assert cited and cited <= listed


def test_diagnose_prints_consequences_below_root_cause():
    lines = run("diagnose", CAPTURES / "frameworks/spark-executor-oom.pcap.xz").stdout.splitlines()
    titles = [line[:8].strip() + line[8:].partition("  ")[0] for line in lines if "packet" in line]
    assert titles == [
        "ERROR Out of heap memory x2",
        "leads to ApplicationMaster failed x2",
        "leads to Application failed",
    ]
    (action,) = [line for line in lines if line.startswith("  action")]
    assert (
        "spark.executor.memory" in action and "-containerId container_1799309085147_0002_01_000002" in action
    )
    assert "container_1799309085147_0002_02_000002 (executor " in lines[1]


@pytest.mark.parametrize(
    "name",
    [
        "incidents/oversize-message.pcap",
        "incidents/rm-backoff.pcap",
        "incidents/slow-rm.pcap",
        "legacy/0.23.11-v5.pcap",
    ],
)
def test_diagnose_suggested_commands_select_calls(name):
    advice = " ".join(
        each["advice"] for each in json_lines(run("diagnose", CAPTURES / name, "--json").stdout)
    )
    commands = set(re.findall(r"`yarnsniff ([^`]+)`", advice))
    assert commands
    for command in commands:
        assert json_lines(run(*command.split(), "--json", CAPTURES / name).stdout), command


def test_diagnose_of_healthy_job_exits_with_0():
    process = run("diagnose", CAPTURES / "3.4.2-shell.pcap")
    assert (process.returncode, process.stdout) == (0, "")
    assert "No findings." in process.stderr


def test_diagnose_of_encrypted_capture_qualifies_summary():
    assert (
        "No findings in what was decoded" in run("diagnose", CAPTURES / "3.4.2-kerberos-privacy.pcap").stderr
    )


def test_diagnose_with_filter_selects_findings():
    findings = json_lines(run("diagnose", FAILURES, "--json", "--app", "5").stdout)
    assert [(finding["finding"], finding["applications"]) for finding in findings] == [
        ("application-killed", [f"{APPLICATION}_0005"])
    ]


def test_diagnose_html_on_failure_preserves_input_and_existing_page(tmp_path):
    capture, page = shutil.copy(FAILURES, tmp_path), tmp_path / "page.html"
    assert run("diagnose", capture, "--html", capture).returncode == 2
    assert (tmp_path / FAILURES.name).read_bytes() == FAILURES.read_bytes()
    page.write_text("earlier")
    assert run("diagnose", tmp_path / "absent.pcap", "--html", page).returncode == 2
    assert page.read_text() == "earlier"
