"""`diagnose` names the root cause of a real Spark job that fails on the lab."""

import pytest

from tests.lab.frameworks import logs, spark
from tests.lab.frameworks.recorder import create_cluster, run_scenario
from tests.support import json_lines, run

pytestmark = pytest.mark.needs("root", "jdk17", "mvn", "tcpdump", "ethtool", "module:pyspark")


def test_diagnose_of_spark_driver_heap_exhaustion_reports_root_cause_first(tmp_path):
    (scenario,) = (scenario for scenario in spark.SCENARIOS if scenario.name == "spark-driver-heap-oom")
    capture = tmp_path / "spark.pcap"
    with create_cluster() as cluster:
        application = run_scenario(cluster, scenario, capture)
        assert logs.search_logs(cluster, application, scenario.cause_pattern), cluster.log("client")
    first_finding = json_lines(run("diagnose", "--json", capture).stdout)[0]
    assert "OutOfMemoryError: Java heap space" in str(first_finding)
    assert application in str(first_finding)
    assert first_finding["caused_by"] is None
