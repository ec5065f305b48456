from collections import Counter

import yarnsniff
from tests.support import CAPTURES, json_lines, run, truth
from yarnsniff.analyze.sessions import find_sessions


def test_sessions_with_several_connections_counts_calls_by_role():
    capture = CAPTURES / "3.4.2-shell.pcap"
    protocols = Counter(call["protocol"].rpartition(".")[2] for call in truth(capture))
    [session] = json_lines(run("sessions", capture, "--json").stdout)
    assert [session[f"{role}_calls"] for role in ("rm", "node", "localizer")] == [
        protocols[f"{name}ProtocolPB"]
        for name in ("ApplicationMaster", "ContainerManagement", "Localization")
    ]
    assert (session["user"], session["final_status"], session["mid_session"]) == ("alice", "SUCCEEDED", False)


def test_find_sessions_with_failures_reports_final_status_and_failovers():
    sessions = find_sessions(yarnsniff.read(CAPTURES / "3.4.2-failures.pcap"))
    assert [
        (session.application[-1], session.final_status, session.counters.failovers) for session in sessions
    ] == [
        ("2", None, 0),
        ("3", "KILLED", 0),
        ("4", "FAILED", 0),
        ("5", "KILLED", 0),
        ("6", "SUCCEEDED", 1),
    ]


def test_sessions_with_filter_selects_entire_sessions():
    sessions = json_lines(run("sessions", CAPTURES / "3.4.2-failures.pcap", "--errors", "--json").stdout)
    assert [(session["application"][-1], session["rm_calls"]) for session in sessions] == [
        ("3", 6),
        ("6", 28),
    ]


def test_sessions_with_partial_capture_reports_localizer_only_and_mid_session():
    [session] = find_sessions(yarnsniff.read(CAPTURES / "3.4.2-shell.pcap", method="heartbeat"))
    assert (session.id, session.counters.rm_calls) == ("appattempt_1799095437419_0001_000001", 0)
    assert run("sessions", CAPTURES / "3.4.2-midstream.pcap.xz").stdout.count("starts mid-session") == 4
