"""Each provoked incident gives its findings and no others. The ids are those in the daemons' logs."""

import re

import pytest

from tests.analyze.helpers import diagnose, read_results
from tests.support import CAPTURES

# A row is a finding: its name, text from its summary or diagnostics, and its most specific ids,
# without the cluster's time stamp and the hosts' domain.
EXPECTED = {
    "stuck-accepted": [
        ("stuck-accepted", "launched and has not registered", "0001"),
        ("stuck-accepted", "Queue's AM resource limit exceeded", "0002"),
        ("stuck-accepted", "no node has capacity", "0003"),
    ],
    "stuck-accepted-user-limit": [("stuck-accepted", "its user's limit", "0002")],
    "stuck-accepted-no-nodes": [("stuck-accepted", "the cluster has no resources", "0001")],
    "starved-asks": [
        (
            "asks-starved",
            "2 containers of 2048 MB and received none in 72 s: its headroom is only 1024 MB",
            "0001",
        ),
        ("asks-starved", "accepts only gone.lab.example", "0002"),
        ("asks-starved", "blacklisted 1 node of 1", "0003"),
        ("asks-starved", "label gpu", "0004"),
    ],
    "surplus-containers": [
        ("surplus-containers", "released 12 of 14", " ".join(f"0001_01_{n:06}" for n in range(3, 15))),
        ("containers-unused", "expired since it was unused", "0002_01_000001 0002_01_000002"),
        ("application-failed", "FAILED", "0002"),
    ],
    "ask-refused": [
        ("ask-refused", "greater than maximum allowed allocation", "0001 0002 0004"),
        ("ask-refused", "permission to access all labels", "0003"),
    ],
    "wrong-port": [
        ("wrong-port", "Unknown protocol", ""),
        ("wrong-port", ":8088, which is an HTTP port", ""),
        ("wrong-port", "HTTP request to 198.18.133.10:8032", ""),
        ("wrong-version", "cannot communicate with client version 8", ""),
    ],
    "unknown-method": [("wrong-version", "Unknown method getClusterNodeAttributes", "")],
    "wrong-auth": [
        ("wrong-authentication", "SIMPLE authentication is not enabled", ""),
        ("wrong-authentication", "abandoned the SASL handshake", ""),
    ],
    "token-stale": [
        ("invalid-token", "not found in AMRMTokenSecretManager", "0001"),
        ("invalid-token", "This token is expired", "0002_01_000001"),
        ("invalid-token", "Invalid AMRMToken", "0003"),
        ("containers-unused", "expired", "0002_01_000001"),
        ("application-failed", "FAILED", "0002"),
    ],
    "token-previous-rm": [
        ("invalid-token", "allocated by a previous RM", "0001_01_000001"),
        ("server-down", ":8031", ""),
        ("node-resync", "Node not found", "nm1"),
    ],
    "token-delegation": [("invalid-token", "has expired", "")],
    "memory-kill": [
        ("memory-kill", "beyond the 'PHYSICAL'", "0001_01_000001"),
        ("memory-kill", "beyond the 'VIRTUAL'", "0001_01_000002"),
        ("application-failed", "FAILED", "0001"),
    ],
    "localization-failed": [
        ("localization-failed", "changed on src filesystem", "0001_01_000001"),
        ("localization-failed", "does not exist", "0001_01_000002 0001_01_000003"),
        ("application-failed", "FAILED", "0001"),
    ],
    "localization-stalled": [("localization-stalled", "never-arrives.jar", "0001_01_000001")],
    "am-out-of-step": [
        ("am-out-of-step", "not registered", "0001"),
        ("am-out-of-step", "registered twice", "0002"),
        ("am-out-of-step", "Invalid responseId", "0003"),
        ("am-out-of-step", "after its attempt had ended", "0004"),
        ("application-killed", "killed by alice", "0004"),
    ],
    "node-resync": [
        ("node-resync", "Node not found resyncing", "nm1"),
        ("node-resync", "Too far behind", "gw"),
        ("server-hung-up", "nodeHeartbeat", ""),
    ],
    "node-refused": [
        ("node-refused", "Disallowed NodeManager", "nm1 nm2"),
        ("node-refused", "minimum allocations", "nm3"),
    ],
    "node-unhealthy": [
        ("node-unhealthy", "local-dirs have errors", "nm1"),
        ("node-unhealthy", "eth0 drops packets", "nm2"),
        ("containers-lost", "on nm1", "0001_01_000001"),
        ("containers-lost", "on nm2", "0001_01_000002"),
    ],
    "disks-failed": [
        ("node-unhealthy", "local-dirs have errors", "nm1"),
        ("containers-lost", "Most of the disks failed", "0001_01_000001"),
    ],
    "node-lost": [("node-lost", "LOST", "nm2"), ("containers-lost", "on nm2", "0001_01_000002")],
    "preemption": [("preemption", "was preempted", "0001_01_000003 0001_01_000004")],
    "standby-rm": [
        ("connection-refused", "198.18.144.12:8032", ""),
        ("standby-rm", "rm2 is not Active", ""),
    ],
    "rm-failover": [
        ("server-down", "198.18.88.11:8031", ""),
        ("server-hung-up", "allocate", "0001"),
        ("am-out-of-step", "not registered", "0001"),
        ("node-resync", "RESYNC", "nm1"),
    ],
    "slow-rm": [("slow-server", "took 13 s", "0001"), ("no-response", "after 10 s", "0001")],
    "rm-backoff": [("server-busy", "Server too busy", "")],
    "oversize-message": [
        ("oversize-message", "request of 136,315,171 bytes", ""),
        ("oversize-message", "response of 136,315,957 bytes", ""),
    ],
    "localizer-colon-in-name": [
        ("localization-stalled", "nothing to fetch", "0002_01_000001"),
        ("application-failed", "container never started", "0002"),
    ],
    "localizer-fetch-failure": [
        ("localization-failed", "changed on src filesystem", "0003_01_000002"),
        ("application-failed", "FAILED", "0003"),
    ],
    "localizer-npe-after-kill": [("server-fault", "getPathForLocalization", "0003")],
    "nm-exit-null-resource-url": [
        ("server-hung-up", "getContainerStatuses", "0007"),
        ("application-failed", "FAILED", "0007"),
    ],
    "response-id-ahead": [("am-out-of-step", "wrong response id", "0002")],
}

INCIDENTS_WITHOUT_LOG = {
    "localizer-colon-in-name",
    "localizer-fetch-failure",
    "localizer-npe-after-kill",
    "nm-exit-null-resource-url",
    "response-id-ahead",
}


def get_most_specific_ids(finding):
    ids = finding["containers"] or finding["applications"] or finding["nodes"]
    return " ".join(re.sub(r"^[a-z]+_\d+_|\.lab\.example.*", "", identifier) for identifier in ids)


@pytest.mark.parametrize("name", EXPECTED)
def test_diagnosis_of_incident_gives_expected_findings(name):
    findings = diagnose(read_results(f"incidents/{name}.pcap"))
    for finding_name, expected_text, ids in EXPECTED[name]:
        matching = [
            finding
            for finding in findings
            if finding["finding"] == finding_name
            and expected_text in f"{finding['summary']} {finding['diagnostics']}"
        ]
        assert [get_most_specific_ids(finding) for finding in matching] == [ids], (
            finding_name,
            expected_text,
        )
        assert matching[0]["calls"] and matching[0]["advice"]
    assert len(findings) == len(EXPECTED[name])
    if name not in INCIDENTS_WITHOUT_LOG:
        log = (CAPTURES / f"incidents/{name}.log").read_text()
        logged_ids = set(re.findall(r"(?:application|container)_\w+", log))
        assert {
            identifier
            for finding in findings
            for identifier in (*finding["applications"], *finding["containers"])
        } <= logged_ids


def test_container_exit_reported_by_node_and_am_counts_once():
    physical = next(
        finding
        for finding in diagnose(read_results("incidents/memory-kill.pcap"))
        if finding["exit_status"] == -104
    )
    assert (physical["count"], physical["nodes"], physical["users"]) == (
        1,
        ["nm1.lab.example:8041"],
        ["alice"],
    )


def test_finding_with_several_occurrences_keeps_distinct_diagnostics():
    (finding,) = diagnose(read_results("incidents/token-delegation.pcap"))
    assert finding["count"] == 2
    assert finding["exception"] == "org.apache.hadoop.security.token.SecretManager$InvalidToken"
    assert ["can't be found in cache" in text for text in finding["other_diagnostics"]] == [True]


def test_connection_refused_rule_counts_every_refusal():
    findings = diagnose(read_results("incidents/standby-rm.pcap"))
    assert [finding["count"] for finding in findings] == [33, 1]  # tshark: 33 resets from port 8032
