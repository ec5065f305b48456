"""Replayed localization, retries, settings and event order, checked against the logs of real daemons."""

import re
from dataclasses import replace

import pytest

from tests.replay.helpers import (
    FINISH,
    REGISTER,
    build_allocate,
    build_ask,
    build_session_from_calls,
    build_start,
    list_differences,
    load_recorded_session,
    make_container_id,
    replay_at_max_speed,
)
from tests.support import CAPTURES
from yarnsniff.replay import ReplayError, Target, load, replay
from yarnsniff.replay.execution.download_stub import DownloadStub

pytestmark = pytest.mark.needs("jdk17", "mvn")

REGRESSIONS = CAPTURES / "regressions"


def build_entry(name, resource_type="FILE", visibility="APPLICATION", **fields):
    """Return the `localResources` entry for the HDFS file `name`."""
    url = {"scheme": "hdfs", "file": f"/data/{name}"}
    resource = {"resource": url, "size": 9, "timestamp": 1700000000000, "type": resource_type}
    return {"key": name, "value": resource | {"visibility": visibility} | fields}


def build_heartbeat(number, *fetched_entries, action="LIVE"):
    """Return a localizer heartbeat of container `number` that reports `fetched_entries` as fetched."""
    statuses = [
        {"resource": entry["value"], "status": "FETCH_SUCCESS", "localPath": {"file": "/a/b"}, "localSize": 9}
        for entry in fetched_entries
    ]
    request = {"localizer_id": make_container_id(number)} | ({"resources": statuses} if statuses else {})
    return {"method": "heartbeat", "request": request, "response": {"action": action}, "server": "nm:8040"}


def build_successful_session(*entries):
    """Return a session whose only container declares `entries` and exits with 0."""
    return build_session_from_calls(
        REGISTER,
        build_allocate(ask=[build_ask(1)]),
        build_allocate(granted=[2]),
        build_start(2, localResources=list(entries)),
        build_allocate(exit_statuses={2: 0}),
        FINISH,
    )


def count_grants(result):
    return len(result.outcome.state.collect_grants())


def test_replay_shared_resources_are_unpacked_once_and_cached(cluster):
    entries = [
        build_entry("public.tar.gz", "ARCHIVE", "PUBLIC"),
        build_entry("private.zip", "ARCHIVE", "PRIVATE"),
        build_entry("plain.tar", "ARCHIVE"),
        build_entry("job.jar", "PATTERN", pattern="(?:classes/|lib/).*"),
        build_entry("job.xml"),
    ]
    command = ["test -f public.tar.gz/x -a -f private.zip/x -a -f plain.tar/x -a -s job.xml -a -d job.jar"]
    session = build_session_from_calls(
        REGISTER,
        build_allocate(ask=[build_ask(2)]),
        build_allocate(granted=[2, 3]),
        build_start(2, localResources=entries, command=command),
        build_allocate(exit_statuses={2: 0}),
        {"method": "getContainerStatuses", "request": {"container_id": [make_container_id(2)]}},
        build_start(3, localResources=entries, command=command),
        build_allocate(exit_statuses={3: 0}),
        FINISH,
    )
    result = replay_at_max_speed(session, cluster, real_commands=True)
    assert list_differences(result) == []
    live_ids = [live_id for _, live_id in result.outcome.container_id_pairs]
    assert [f"Created localizer for {live_id}" in cluster.log("nm1") for live_id in live_ids] == [True, False]


def test_replay_recorded_localizer_with_cached_resources_completes(cluster):
    fetched, cached = build_entry("fetched.txt"), [build_entry("cached.txt"), build_entry("cached.jar")]
    session = build_session_from_calls(
        REGISTER,
        build_allocate(ask=[build_ask(2)]),
        build_allocate(granted=[2, 3]),
        build_start(2, localResources=[*cached, fetched]),
        build_heartbeat(2, fetched),
        build_allocate(exit_statuses={2: 0}),
        build_heartbeat(2, action="DIE"),
        build_start(3, localResources=[fetched]),
        build_allocate(exit_statuses={3: 0}),
        FINISH,
    )
    assert list_differences(replay_at_max_speed(session, cluster)) == []


def test_replay_unreachable_stub_works_with_only_am(cluster, monkeypatch):
    start_stub = DownloadStub.start

    async def start_and_close(self, address):
        await start_stub(self, address)
        await self.close()

    monkeypatch.setattr(DownloadStub, "start", start_and_close)
    session = build_successful_session(build_entry("a.txt", visibility="PUBLIC"))
    with pytest.raises(ReplayError, match=r"cannot reach the download stub .*refused.*--only am"):
        replay_at_max_speed(session, cluster)
    assert replay_at_max_speed(session, cluster, only="am").verdict.same


@pytest.mark.needs("krb5kdc", "module:gssapi")
def test_replay_kerberos_node_downloads_served_resources(shared_cluster, monkeypatch):
    cluster = shared_cluster("3.4.2", kerberos="privacy")
    for name, value in cluster.env.items():
        monkeypatch.setenv(name, str(value))
    session = build_successful_session(build_entry("a.txt", visibility="PUBLIC"), build_entry("b.txt"))
    assert list_differences(replay(session, Target.from_conf(cluster.conf_dir))) == []


def test_replay_yarn_9968_working_download_differs(cluster):
    result = replay_at_max_speed(load(REGRESSIONS / "yarn-9968-public-localizer.jsonl"), cluster)
    ((_, live_id),) = result.outcome.container_id_pairs
    assert len(list_differences(result)) == 1
    assert f"{live_id} transitioned from RUNNING to EXITED_WITH_SUCCESS" in cluster.log("nm1")


def test_replay_retried_container_is_launched_as_often_as_recorded(cluster):
    result = replay_at_max_speed(load_recorded_session("regressions/retry.pcap"), cluster)
    ((_, live_id),) = result.outcome.container_id_pairs
    assert list_differences(result) == []
    assert cluster.log("nm1").count(f"{live_id} transitioned from RUNNING to RELAUNCHING") == 3


def test_replay_amrmproxy_session_matches(cluster):
    result = replay_at_max_speed(load_recorded_session("regressions/amrmproxy.pcap"), cluster)
    assert (list_differences(result), count_grants(result)) == ([], 3)


def test_replay_yarn_11702_grant_count_follows_release(cluster, fresh_cluster):
    """In captures/bugs/yarn-11702.log, a Java client receives 3 containers, and 2 with the fix."""
    properties = {"yarn.resourcemanager.scheduler.autocorrect.container.allocation": "true"}
    fixed_cluster = fresh_cluster("3.5.0", properties=properties)
    for path in (REGRESSIONS / "yarn-11702-over-allocation.jsonl", CAPTURES / "bugs" / "yarn-11702.jsonl"):
        affected_result = replay_at_max_speed(load(path), cluster)
        assert (list_differences(affected_result), count_grants(affected_result)) == ([], 3)
        fixed_result = replay_at_max_speed(load(path), fixed_cluster, timeout=8)
        assert fixed_result.verdict.status == "DIFFERENT"
    # Only the Java client's asks have `execution_type_request`, without which the fix throws an exception.
    assert count_grants(fixed_result) == 2


def test_replay_application_label_starves_as_recorded(fresh_cluster):
    """The labelled node has 8192 MB. Beside the AM's 1024 MB, only one container of 4096 MB fits."""
    properties = {"yarn.node-labels.enabled": "true"}
    for queue in ("root", "root.default"):
        prefix = f"yarn.scheduler.capacity.{queue}.accessible-node-labels"
        properties |= {prefix: "*", f"{prefix}.gpu.capacity": 100}
    cluster = fresh_cluster("3.4.2", properties=properties)
    (node,) = cluster.rest("nodes")["nodes"]["node"]
    cluster.run_rmadmin("-addToClusterNodeLabels", "gpu")
    cluster.run_rmadmin("-replaceLabelsOnNode", f"{node['id']}=gpu")
    session = load_recorded_session("regressions/application-label.pcap")
    session = replace(session, steps=tuple(step for step in session.steps if step.at < 12))
    assert list_differences(replay_at_max_speed(session, cluster)) == []
    assert re.search(r"assignedContainer .* requestedPartition=gpu", cluster.log("rm"))
