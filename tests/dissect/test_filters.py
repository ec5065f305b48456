from datetime import UTC, datetime

import pytest

from tests.support import CAPTURES, truth
from yarnsniff import YarnsniffError, read

FAILURES = CAPTURES / "3.4.2-failures.pcap"
SHELL = CAPTURES / "3.4.2-shell.pcap"
APPLICATION = "application_1799095437419_0001"


def select_calls(capture, **filters):
    return {(call.client, call.call_id) for call in read(capture, **filters)}


@pytest.mark.parametrize(
    ("filters", "predicate"),
    [
        ({"method": "ALLOCATE"}, lambda call: call["method"] == "allocate"),
        (
            {"method": "allocate, st*Containers"},
            lambda call: call["method"] in ("allocate", "startContainers", "stopContainers"),
        ),
        ({"protocol": "localization"}, lambda call: call["protocol"].endswith("LocalizationProtocolPB")),
        ({"host": ":8031"}, lambda call: call["server"].endswith(":8031")),
        ({"host": "10.9.0.10:8030"}, lambda call: call["server"] == "10.9.0.10:8030"),
        ({"host": "10.9.0.0/28"}, lambda call: "10.9.0.10:" in call["server"] + call["client"]),
        ({"errors": True}, lambda call: call["status"] != "SUCCESS"),
        (
            {"errors": True, "method": ["allocate"]},
            lambda call: call["status"] != "SUCCESS" and call["method"] == "allocate",
        ),
        ({"slower_than": "4s"}, lambda call: call["status"] == "NO_RESPONSE"),
    ],
)
def test_read_filter_selects_same_calls_as_truth(filters, predicate):
    expected = {(call["client"], call["call_id"]) for call in truth(FAILURES) if predicate(call)}
    assert expected
    assert select_calls(FAILURES, **filters) == expected


def test_read_ipv6_host_filter_matches_normalized_address():
    capture = CAPTURES / "3.4.2-ipv6.pcap"
    expected = {
        (call["client"], call["call_id"]) for call in truth(capture) if call["server"].endswith(":8030")
    }
    assert select_calls(capture, host="[fd00:9:0::10]:8030") == expected


@pytest.mark.parametrize(
    "value", [APPLICATION, "1", "0001", "container_1799095437419_0001_01_000002", "job_1799095437419_0001"]
)
def test_read_app_filter_selects_client_am_container_and_localizer_calls(value):
    calls = list(read(SHELL, app=value))
    assert {call.application for call in calls} == {APPLICATION}
    ports = (":8030", ":8040", ":33265")
    expected = {(call["client"], call["call_id"]) for call in truth(SHELL) if call["server"].endswith(ports)}
    assert expected < {(call.client, call.call_id) for call in calls}
    assert {"submitApplication", "getApplicationReport"} < {call.method for call in calls}


@pytest.mark.parametrize("name", ["3.4.2-shell.pcap", "2.2.0-jobs.pcap", "3.4.2-kerberos-integrity.pcap"])
def test_call_from_am_has_submitting_user(name):
    allocations = list(read(CAPTURES / name, method="allocate"))
    assert {call.user.partition("@")[0] for call in allocations} == {"alice"}
    assert len(select_calls(CAPTURES / name, method="allocate", user="alice")) == len(allocations)


def test_call_from_mid_stream_am_has_application_of_allocated_containers():
    granted = [
        call
        for call in read(CAPTURES / "3.4.2-midstream.pcap.xz", method="allocate")
        if call.connection.is_mid_stream and call.response and "allocated_containers" in call.response
    ]
    assert granted
    for call in granted:
        owner = call.response["allocated_containers"][0]["id"]["app_attempt_id"]["application_id"]
        assert call.application == f"application_{owner['cluster_timestamp']}_{owner['id']:04d}"


def test_read_time_filter_accepts_each_format():
    calls = list(read(SHELL))
    timestamp = int(calls[40].time)
    expected = {(call.client, call.call_id) for call in calls if call.time >= timestamp}
    local, utc = datetime.fromtimestamp(timestamp), datetime.fromtimestamp(timestamp, UTC)
    for value in (
        str(timestamp),
        f"{local:%F %T},000",
        f"{local:%FT%T}",
        f"{utc:%FT%T}Z",
        f"{local:%T}",
        utc,
    ):
        assert select_calls(SHELL, since=value) == expected
        assert select_calls(SHELL, until=value) == select_calls(SHELL) - expected


@pytest.mark.parametrize(
    "filters",
    [
        {"app": "mine"},
        {"host": "rm.example"},
        {"since": "noon"},
        {"slower_than": "fast"},
        {"method": ","},
        {"host": ":99999"},
        {"since": "14:30", "until": "14:00"},
    ],
)
def test_read_invalid_filter_value_raises(filters):
    with pytest.raises(YarnsniffError):
        read(SHELL, **filters)


def test_read_protocol_filter_matches_avro_protocol():
    capture = CAPTURES / "legacy" / "mr279-avro-v4.pcap"
    records = [call for call in truth(capture) if "AMRMProtocol" in (call.get("avro_protocol") or "")]
    assert records
    assert select_calls(capture, protocol="AMRM") == {(call["client"], call["call_id"]) for call in records}
