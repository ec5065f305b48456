"""Metrics from real captures, and a real Prometheus that scrapes `live` during a job."""

import json
import operator
import re
import socket
import subprocess
from collections import Counter
from contextlib import contextmanager
from importlib.resources import files
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import pytest
from prometheus_client import generate_latest

from tests.dissect.traffic import SyntheticConnection, write_capture
from tests.lab import wait_for
from tests.support import CAPTURES, COMMAND, ROOT, json_lines, run, truth
from yarnsniff.capture import CaptureFiles
from yarnsniff.dissect import CallFilter, Dissector
from yarnsniff.errors import YarnsniffError
from yarnsniff.live.metrics.server import create_metrics, start_server
from yarnsniff.live.monitor import LiveMonitor, create_diagnosis, create_diagnosis_observer
from yarnsniff.schema import load_era
from yarnsniff.wire import v9
from yarnsniff.wire.events import Response

SHELL = CAPTURES / "3.4.2-shell.pcap"
ALERTS = files("yarnsniff.live.metrics") / "alerts.yml"


def collect_metrics(path):
    source, dissector, diagnosis = CaptureFiles([path]), Dissector(), create_diagnosis(None)
    source.drop_count = 0
    registry, observers = create_metrics(diagnosis, source.counters, dissector.counters)
    observers.insert(0, create_diagnosis_observer(diagnosis))
    for update in LiveMonitor(source, dissector, CallFilter(), 3600.0, None, print).iter_updates():
        for observe in observers:
            observe(update)
    return registry


def get_samples(registry, name):
    samples = (sample for metric in registry.collect() for sample in metric.samples)
    return {tuple(each.labels.values()): each.value for each in samples if each.name == f"yarnsniff_{name}"}


def test_call_counts_equal_hadoops_decoding():
    registry = collect_metrics(SHELL)
    assert get_samples(registry, "calls_total") == Counter(
        (call["method"], call["status"]) for call in truth(SHELL)
    )
    assert sum(get_samples(registry, "call_latency_seconds_count").values()) == len(truth(SHELL))
    assert get_samples(registry, "call_errors_total") == {
        ("getResourceProfiles", "YARNFeatureNotEnabledException"): 1
    }


def test_grants_and_exits_are_counted_once():
    responses = [call["response"] for call in truth(SHELL) if call["method"] == "allocate"]
    grant_count = sum(len(response.get("allocated_containers", ())) for response in responses)
    assert get_samples(collect_metrics(SHELL), "container_wait_seconds_count") == {
        ("root.default",): grant_count
    }
    exits = get_samples(collect_metrics(CAPTURES / "incidents/memory-kill.pcap"), "container_exits_total")
    assert (exits["killed_exceeded_pmem",], exits["killed_exceeded_vmem",]) == (1, 1)


def test_pending_requests_are_reported_by_queue(tmp_path):
    connection = SyntheticConnection()
    protocol = "org.apache.hadoop.yarn.api.ApplicationMasterProtocolPB"
    ask = {"priority": {"priority": 1}, "resource_name": "*", "num_containers": 7}
    schema = load_era("v9").get_method(protocol, "allocate")
    connection.send(True, v9.write_preamble(False))
    connection.send(
        True,
        v9.write_request(1, bytes(16), protocol, "allocate", schema.request_type.from_dict({"ask": [ask]})),
    )
    body = schema.response_type.from_dict({"response_id": 1})
    connection.send(False, v9.write_response(Response(1, 0, "SUCCESS", body, 0, None, None), bytes(16)))
    registry = collect_metrics(write_capture(tmp_path, connection.close()))
    assert get_samples(registry, "pending_containers") == {("(unknown)",): 7}


def test_label_sets_are_bounded_for_arbitrary_methods_and_exceptions(tmp_path):
    connection = SyntheticConnection()
    connection.send(True, v9.write_preamble(False))
    for number in range(1000):
        connection.send(True, v9.write_request(number, bytes(16), "Protocol", f'method"\n{number}', b""))
        response = Response(number, 0, "ERROR", None, 0, f"Exception{number}", "failed")
        connection.send(False, v9.write_response(response, bytes(16)))
    registry = collect_metrics(write_capture(tmp_path, connection.close()))
    calls, errors = (get_samples(registry, name) for name in ("calls_total", "call_errors_total"))
    assert (len(calls), len(errors)) == (51, 501)
    assert sum(calls.values()) == sum(errors.values()) == 1000


@pytest.mark.parametrize("address", ["", "metrics", "65536", "localhost:"])
def test_start_server_invalid_address_is_rejected(address):
    with pytest.raises(YarnsniffError, match="must be"):
        start_server(address, None)


@pytest.mark.needs("promtool")
def test_promtool_accepts_metrics_rules_and_documented_configuration(tmp_path):
    text = generate_latest(collect_metrics(CAPTURES / "3.4.2-failures.pcap"))
    assert all(line.startswith((b"#", b"yarnsniff_")) for line in text.splitlines())
    subprocess.run(["promtool", "check", "metrics"], input=text, check=True)
    subprocess.run(
        ["promtool", "check", "config", write_configuration(tmp_path, "127.0.0.1:9831")], check=True
    )


def write_configuration(directory, target):
    """Write the manual's Prometheus configuration, with short intervals and `target`."""
    (documented,) = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/prometheus.md").read_text(), re.DOTALL)
    (directory / "alerts.yml").write_text(ALERTS.read_text())
    path = directory / "prometheus.yml"
    intervals = "global: {scrape_interval: 1s, evaluation_interval: 1s}\n"
    path.write_text(intervals + documented.replace("127.0.0.1:9831", target))
    return path


@contextmanager
def start_process(command, log_path):
    with log_path.open("w") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            yield
        finally:
            process.kill()


def query_prometheus(address, expression):
    try:
        url = f"http://{address}/api/v1/query?{urlencode({'query': expression})}"
        with build_opener(ProxyHandler({})).open(url) as response:
            return json.load(response)["data"]["result"]
    except OSError:
        return []


@pytest.mark.needs("root", "jdk17", "mvn", "ethtool", "tcpdump", "prometheus")
def test_prometheus_counts_equal_stats_and_lost_node_alert_fires(fresh_cluster, tmp_path):
    cluster = fresh_cluster("3.4.2", network="bridge", nodes=2)
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
    capture, log = tmp_path / "tcpdump.pcap", tmp_path / "live.log"
    live = [*COMMAND, "live", "-i", cluster.interface, "--quiet", "--metrics", "0"]

    def count_job_calls():
        """Return the counts of Prometheus and of `stats`, without the heartbeats that never pause.

        A capture that starts between a heartbeat and its response has one call without a method.
        """
        samples = query_prometheus(address, "sum by (method) (yarnsniff_calls_total)")
        scraped = {each["metric"]["method"]: int(each["value"][1]) for each in samples}
        counted = {row["method"]: row["calls"] for row in json_lines(run("stats", "--json", capture).stdout)}
        return [
            {name: count for name, count in each.items() if name not in ("nodeHeartbeat", "(unknown)", None)}
            for each in (scraped, counted)
        ]

    with start_process(live, log), cluster.capture(capture):
        wait_for(lambda: "listening" in log.read_text(), "live")
        target = re.search(r"http://(127\.0\.0\.1:\d+)/metrics", log.read_text())[1]
        prometheus = [
            "prometheus",
            f"--config.file={write_configuration(tmp_path, target)}",
            f"--storage.tsdb.path={tmp_path / 'data'}",
            f"--web.listen-address={address}",
        ]
        with start_process(prometheus, tmp_path / "prometheus.log"):
            cluster.shell("-shell_command", "true")
            wait_for(lambda: operator.eq(*count_job_calls()), "equal counts")
            assert count_job_calls()[0].keys() >= {"submitApplication", "allocate", "finishApplicationMaster"}
            assert query_prometheus(address, "ALERTS") == []
            cluster.kill("nm2")
            alert = 'ALERTS{alertname="YarnNodeLost", alertstate="firing"}'
            wait_for(lambda: query_prometheus(address, alert), "the alert")
