"""Tests of the Spark data source on real Spark, with two executor processes."""

import gzip
import json
import os
import shutil
import sys
import time
from collections import Counter

import pytest

import yarnsniff
from tests.capture.packets import encode_pcap, read_ipv4_packets
from tests.export import s3_server
from tests.export.helpers import assert_rows_equal, build_busy_files, write_files
from tests.support import CANARY, CAPTURES, comparable, json_lines, run, truth

pytestmark = pytest.mark.needs("java", "module:pyspark")

SHELL = CAPTURES / "3.4.2-shell.pcap"
HOSTS = ("nm1", "nm2", "rack/rm")
CREDENTIAL_STORE_SETTING = "hadoop.security.credential.provider.path"
SETTINGS = {
    "spark.master": "local-cluster[2,1,512]",
    "spark.executor.memory": "512m",
    "spark.driver.host": "127.0.0.1",
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
    "spark.scheduler.minRegisteredResourcesRatio": "1",
    "spark.scheduler.maxRegisteredResourcesWaitingTime": "300s",
    "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC",
    "spark.executor.extraJavaOptions": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC",
    "spark.hadoop.fs.s3a.endpoint": "http://127.0.0.1:1",  # until `s3_bucket` sets the server's
    "spark.hadoop.fs.s3a.access.key": s3_server.ACCESS_KEY,
    "spark.hadoop.fs.s3a.secret.key": s3_server.SECRET_KEY,
    "spark.hadoop.fs.s3a.path.style.access": "true",
}


@pytest.fixture(scope="module")
def aws_environment():
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in s3_server.CLIENT_ENVIRONMENT.items():
            patch.setenv(name, value)
        yield


@pytest.fixture(scope="module")
def spark(tmp_path_factory, aws_environment):
    from pyspark.find_spark_home import _find_spark_home
    from pyspark.sql import SparkSession

    spark_home = tmp_path_factory.mktemp("spark")
    # The workers write under SPARK_HOME, which should not be the installed package.
    for entry in os.scandir(_find_spark_home()):
        if entry.name != "work":
            (spark_home / entry.name).symlink_to(entry.path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPARK_HOME", str(spark_home))
        patch.setenv("SPARK_SCALA_VERSION", "2.13")
        patch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
        patch.setenv("SPARK_LOCAL_HOSTNAME", "127.0.0.1")
        patch.setenv("PYSPARK_PYTHON", sys.executable)
        settings = SETTINGS | {"spark.sql.warehouse.dir": str(spark_home / "warehouse")}
        session = SparkSession.builder.config(map=settings).getOrCreate()
        yarnsniff.export.spark.register(session)
        yield session
        session.stop()


@pytest.fixture(scope="module")
def capture_root(tmp_path_factory):
    """nm1's capture is rotated every seven packets, under names that do not sort by time."""
    root = tmp_path_factory.mktemp("fleet")
    for host in HOSTS:
        (root / host).mkdir(parents=True)
    packets = read_ipv4_packets(SHELL)
    for file_index, start_index in enumerate(range(0, len(packets), 7)):
        data = encode_pcap(packets[start_index : start_index + 7])
        (root / f"nm1/rpc.pcap{file_index}").write_bytes(gzip.compress(data) if file_index % 2 else data)
    shutil.copy(CAPTURES / "3.4.2-failures.pcap", root / "nm2")
    (root / "nm2/bad.pcap").write_text("tcpdump: permission denied\n")
    shutil.copy(CAPTURES / "3.4.2-lossy.pcap.xz", root / "rack/rm")
    (root / "rack/rm/_SUCCESS").touch()
    return root


@pytest.fixture(scope="module")
def s3_bucket(spark, tmp_path_factory):
    with s3_server.run_s3_server(tmp_path_factory.mktemp("s3")) as (endpoint, bucket):
        spark.conf.set(f"fs.s3a.bucket.{s3_server.BUCKET}.endpoint", endpoint)
        yarnsniff.export.spark.register(spark)
        yield bucket


def write_objects(bucket, directory, files):
    for name, data in files.items():
        with bucket.open_output_stream(f"{directory}/{name}", compression=None) as stream:
            stream.write(data)
    return f"s3a://{s3_server.BUCKET}/{directory}"


def collect_rows(frame):
    from pyspark.sql.functions import unix_micros

    return [row.asDict() for row in frame.withColumn("time", unix_micros("time")).collect()]


def test_load_on_two_executors_equals_read_json(spark, capture_root):
    from pyspark.sql.functions import spark_partition_id

    rows = collect_rows(
        spark.read.format("yarnsniff").load(str(capture_root)).withColumn("task", spark_partition_id())
    )
    for host in HOSTS:
        host_rows = [row for row in rows if row["directory"] == str(capture_root / host)]
        assert_rows_equal(host_rows, json_lines(run("read", "--json", capture_root / host).stdout))
    assert len({(row["directory"], row["task"]) for row in rows}) == len(HOSTS)
    assert CANARY not in str(rows)
    store, deadline = spark.sparkContext._jsc.sc().statusStore(), time.monotonic() + 60
    while not all(store.executorSummary(name).completedTasks() for name in ("0", "1")):
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.mark.needs("weed")
def test_load_of_one_s3_directory_in_three_tasks_equals_read_json(spark, s3_bucket, tmp_path):
    from pyspark.sql.functions import spark_partition_id

    files = build_busy_files()
    frame = spark.read.format("yarnsniff").option("tasks", 3).load(write_objects(s3_bucket, "rm1", files))
    rows = collect_rows(frame.withColumn("task", spark_partition_id()))
    assert_rows_equal(rows, json_lines(run("read", "--json", write_files(tmp_path, files)).stdout))
    assert {(row["directory"], row["task"]) for row in rows} == {("fleet/rm1", task) for task in range(3)}
    assert (rows[-1]["task"], rows[-1]["error"]) == (2, "no queue named <masked>")
    assert CANARY not in str(rows)


@pytest.mark.needs("weed")
def test_load_with_wrong_s3_key_fails_without_showing_keys(spark, s3_bucket):
    location = write_objects(s3_bucket, "nm1", {"rpc.pcap": SHELL.read_bytes()})
    frame = spark.read.format("yarnsniff").option("fs.s3a.secret.key", CANARY).load(location)
    with pytest.raises(Exception, match=f"{location}: .*ACCESS_DENIED") as error:
        frame.collect()
    assert not any(key in str(error.value) for key in (CANARY, s3_server.SECRET_KEY, s3_server.ACCESS_KEY))


def test_read_s3a_properties_includes_credential_store(spark, tmp_path, request):
    from yarnsniff.export.s3a import read_s3a_properties

    spark.conf.set(CREDENTIAL_STORE_SETTING, f"localjceks://file{tmp_path}/keys.jceks")
    request.addfinalizer(lambda: spark.conf.unset(CREDENTIAL_STORE_SETTING))
    factory = spark._jvm.org.apache.hadoop.security.alias.CredentialProviderFactory
    (store,) = factory.getProviders(spark._jsparkSession.sessionState().newHadoopConf())
    characters = spark.sparkContext._gateway.new_array(spark._jvm.char, len(CANARY))
    characters[:] = CANARY
    store.createCredentialEntry("fs.s3a.secret.key", characters)
    store.flush()
    properties = read_s3a_properties(spark)
    assert (properties["fs.s3a.access.key"], properties["fs.s3a.secret.key"]) == (
        s3_server.ACCESS_KEY,
        CANARY,
    )


def test_register_with_corrupt_credential_store_logs_warning(spark, tmp_path, request, caplog):
    (tmp_path / "keys.jceks").write_text("not a key store")
    spark.conf.set(CREDENTIAL_STORE_SETTING, f"localjceks://file{tmp_path}/keys.jceks")
    request.addfinalizer(lambda: spark.conf.unset(CREDENTIAL_STORE_SETTING))
    yarnsniff.export.spark.register(spark)
    assert "a credential store cannot be read" in caplog.text


def test_load_rotated_files_matches_reference_calls(spark, capture_root):
    frame = spark.read.format("yarnsniff").option("show_secrets", True).load((capture_root / "nm1").as_uri())
    rows = [
        row | {name: row[name] and json.loads(row[name]) for name in ("request", "response")}
        for row in collect_rows(frame)
    ]
    assert comparable(rows) == comparable(truth(SHELL))


def test_problems_table_lists_invalid_file(spark, capture_root):
    frame = spark.read.format("yarnsniff").option("table", "problems")
    (row,) = frame.load([str(capture_root / host) for host in HOSTS]).collect()
    assert (row.file, row["count"]) == (str(capture_root / "nm2/bad.pcap"), 1)
    assert row.problem.startswith("not a capture file")


def test_load_with_custom_filesystem_applies_filter(spark, capture_root, request):
    from pyarrow import fs

    request.addfinalizer(lambda: yarnsniff.export.spark.register(spark))
    yarnsniff.export.spark.register(spark, fs.SubTreeFileSystem(str(capture_root), fs.LocalFileSystem()))
    frame = spark.read.format("yarnsniff").option("errors", True).load("nm2")
    statuses = Counter(row.status for row in frame.select("status").collect())
    assert statuses == {"ERROR": 11, "FATAL": 2 + 1, "NO_RESPONSE": 3}  # one FATAL is a failed handshake


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "requires the path of a capture directory"),
        ({"path": "/no/such/path"}, "no files found"),
        ({"path": ".", "metod": "allocate"}, "unknown option 'metod'"),
        ({"path": ".", "table": "files"}, "unknown table 'files'"),
        ({"path": ".", "errors": "yes"}, "true or false"),
        ({"path": ".", "since": "noon"}, "noon"),
        ({"path": ".", "where": "latency >"}, "is invalid"),
        ({"path": ".", "tasks": "0"}, "from 1 to 16"),
    ],
)
def test_reader_with_invalid_option_raises_error(options, message):
    with pytest.raises(yarnsniff.YarnsniffError, match=message):
        yarnsniff.export.spark.CaptureReader(options).partitions()


def test_reader_with_body_filters_selects_exit_of_container():
    reader = yarnsniff.export.spark.CaptureReader(
        {
            "path": str(CAPTURES / "frameworks/spark-executor-oom.pcap.xz"),
            "container": "container_1799309085147_0002_01_000002",
            "failures": "true",
            "where": "contains(['allocate', 'heartbeat'], method)",
        }
    )
    batches = [batch for partition in reader.partitions() for batch in reader.read(partition)]
    assert [method for batch in batches for method in batch["method"].to_pylist()] == ["allocate"]


def test_reader_with_keytab_decrypts_calls():
    capture, keytab = (CAPTURES / f"3.4.2-kerberos-privacy.{suffix}" for suffix in ("pcap", "yarn.keytab"))
    reader = yarnsniff.export.spark.CaptureReader({"path": str(capture), "keytab": str(keytab)})
    rows = sum(batch.num_rows for partition in reader.partitions() for batch in reader.read(partition))
    assert rows == sum("Localization" not in call["protocol"] for call in truth(capture))


def test_reader_logs_truncated_and_deleted_files(tmp_path, caplog):
    packets = read_ipv4_packets(SHELL)
    (tmp_path / "cut").write_bytes(encode_pcap(packets[:300])[:-5])
    (tmp_path / "gone").write_bytes(encode_pcap(packets[300:]))
    reader = yarnsniff.export.spark.CaptureReader({"path": str(tmp_path)})
    (partition,) = reader.partitions()
    (tmp_path / "gone").unlink()
    assert sum(batch.num_rows for batch in reader.read(partition)) == len(list(yarnsniff.read(tmp_path)))
    truncated_message, deleted_message = caplog.messages
    assert f"{tmp_path}/cut: truncated files" in truncated_message
    assert f"{tmp_path}/gone: " in deleted_message


def test_reader_directory_with_archives_gives_calls_of_their_captures(tmp_path, caplog):
    packets, hosts = read_ipv4_packets(SHELL), tmp_path / "hosts"
    for name, data in {
        "hosts/all": encode_pcap(packets[300:]) + encode_pcap(packets[200:300]),
        "a/x": encode_pcap(packets[:200]),
    }.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_bytes(data)
    shutil.make_archive(hosts / "bundle", "zip", tmp_path / "a")
    (tmp_path / "a/x").write_text("No capture.\n")
    shutil.make_archive(hosts / "logs", "gztar", tmp_path / "a")
    reader = yarnsniff.export.spark.CaptureReader({"path": str(hosts)})
    (partition,) = reader.partitions()
    assert sum(batch.num_rows for batch in reader.read(partition)) == len(truth(SHELL))
    (message,) = caplog.messages
    assert "logs.tar.gz: not a capture file but a tar archive" in message
