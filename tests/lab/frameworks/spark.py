"""Spark and PySpark scenarios."""

import zipfile
from functools import partial
from pathlib import Path

from yarnsniff.lab.polling import wait_for
from yarnsniff.lab.spark import find_home

from .recorder import Scenario, build_jar

SOURCE = Path(__file__).with_name("jobs") / "SparkJob.java"
JAVA_25_CLASS_VERSION = 69
# One failure is enough: repeating it only takes longer.
NO_RETRIES = {"spark.yarn.maxAppAttempts": 1, "spark.task.maxFailures": 1, "spark.executor.maxNumFailures": 1}
PYTHON_PROLOGUE = "from pyspark import SparkContext\n"


def submit(cluster, *arguments, properties=None, **options):
    flags = [f"--conf={key}={value}" for key, value in (NO_RETRIES | (properties or {})).items()]
    return cluster.start_spark(*flags, *arguments, **options)


def build_job_jar(cluster):
    return build_jar(cluster, SOURCE, sorted(find_home().glob("jars/*.jar")))


def submit_java(cluster, behaviour="count", main_class="SparkJob", **options):
    return submit(cluster, "--class", main_class, build_job_jar(cluster), behaviour, **options)


def submit_python(cluster, code, **options):
    script = cluster.directory / "scratch/etl.py"
    script.write_text(PYTHON_PROLOGUE + code)
    return submit(cluster, script, **options)


def submit_java_25_class(cluster, **options):
    jar = cluster.directory / "scratch/java25.jar"
    with zipfile.ZipFile(build_job_jar(cluster)) as source, zipfile.ZipFile(jar, "w") as target:
        class_file = bytearray(source.read("SparkJob.class"))
        class_file[7] = JAVA_25_CLASS_VERSION
        target.writestr("SparkJob.class", class_file)
    return submit(cluster, "--class", "SparkJob", jar, "count", **options)


def submit_and_delete_staged_file(cluster, **options):
    lookup_file = cluster.directory / "scratch/countries.csv"
    lookup_file.write_text("NL,Netherlands\n")
    client = submit_java(cluster, properties={"spark.yarn.dist.files": lookup_file}, **options)

    def find_staged_file():  # the client stages its configuration last
        staged_files = cluster.directory.glob(f"spark-staging/*/.sparkStaging/*/{lookup_file.name}")
        return next((path for path in staged_files if path.with_name("__spark_conf__.zip").exists()), None)

    wait_for(find_staged_file, f"{lookup_file.name} in the staging directory").unlink()
    return client


SCENARIOS = [
    Scenario(
        "spark-driver-exception",
        "The driver throws after it has created its SparkContext",
        "IllegalStateException: Table sales.orders has no partition",
        partial(submit_java, behaviour="driver-exception"),
    ),
    Scenario(
        "spark-main-class-not-found",
        "--class names a class that is not in the jar. Both attempts fail",
        "ClassNotFoundException: com.example.DailyReport",
        partial(
            submit_java, main_class="com.example.DailyReport", properties={"spark.yarn.maxAppAttempts": 2}
        ),
    ),
    Scenario(
        "spark-unsupported-class-version",
        "The main class has the class file version of Java 25, and the nodes run Java 17",
        "UnsupportedClassVersionError",
        submit_java_25_class,
    ),
    Scenario(
        "spark-driver-jvm-option",
        "The driver's JVM options have a size with an invalid unit",
        "Invalid thread stack size: -Xss4mb",
        partial(submit_java, properties={"spark.driver.extraJavaOptions": "-Xss4mb"}),
    ),
    Scenario(
        "spark-executor-jvm-option",
        "The executors' JVM options name a monitoring agent that is not installed on the node",
        "Error opening zip file or JAR manifest missing",
        partial(submit_java, properties={"spark.executor.extraJavaOptions": "-javaagent:/opt/jmx/agent.jar"}),
    ),
    Scenario(
        "spark-driver-heap-oom",
        "The driver exhausts its heap",
        "OutOfMemoryError: Java heap space",
        partial(submit_java, behaviour="driver-heap"),
    ),
    Scenario(
        "spark-executor-over-memory-limit",
        "An executor's native memory exceeds memoryOverhead, and the NodeManager kills it",
        "beyond the 'PHYSICAL' memory limit",
        partial(submit_java, behaviour="executor-native-memory"),
    ),
    Scenario(
        "spark-context-timeout",
        "The driver creates no SparkContext within spark.yarn.am.waitTime, so the AM exits 13",
        "TimeoutException: Futures? timed out",
        partial(submit_java, behaviour="slow-start", properties={"spark.yarn.am.waitTime": "3s"}),
    ),
    Scenario(
        "spark-local-master",
        "The driver sets the master local[1] in cluster mode, so the AM never registers and exits 13",
        "exitCode: 13",
        partial(submit_java, behaviour="local-master"),
    ),
    Scenario(
        "spark-executor-memory-above-maximum",
        "The client refuses an executor larger than the maximum allocation, and submits nothing",
        "is above the max threshold",
        partial(submit_java, properties={"spark.executor.memory": "8g"}),
    ),
    Scenario(
        "spark-executor-cores-above-maximum",
        "The AM requests more vcores for an executor than the maximum allocation",
        "InvalidResourceRequestException: Invalid resource request",
        partial(submit_java, properties={"spark.executor.cores": 16}),
    ),
    Scenario(
        "spark-unknown-queue",
        "The job is submitted to a queue that does not exist",
        "unknown queue: reports",
        partial(submit_java, properties={"spark.yarn.queue": "reports"}),
    ),
    Scenario(
        "spark-staged-file-missing",
        "A file is deleted from the staging directory before the node localizes it",
        "countries.csv does not exist",
        submit_and_delete_staged_file,
    ),
    Scenario(
        "pyspark-driver-module-missing",
        "The driver imports a module that is not installed on the node",
        "ModuleNotFoundError: No module named 'pandas'",
        partial(submit_python, code="import pandas"),
    ),
    Scenario(
        "pyspark-executor-module-missing",
        "A task imports a module that is not installed on the node",
        "ModuleNotFoundError: No module named 'numpy'",
        partial(
            submit_python,
            code="def score(value):\n    import numpy\nSparkContext().parallelize([1], 1).foreach(score)",
        ),
    ),
    Scenario(
        "pyspark-interpreter-missing",
        "spark.pyspark.python names an interpreter that is not on the node",
        'Cannot run program "./environment/bin/python"',
        partial(
            submit_python,
            code="SparkContext()",
            properties={"spark.pyspark.python": "./environment/bin/python"},
        ),
    ),
]
