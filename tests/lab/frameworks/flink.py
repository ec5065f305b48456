"""Flink scenarios, in application mode, with the jars of PyPI's apache-flink-libraries."""

import shutil
import sys
from functools import partial
from pathlib import Path

from yarnsniff.lab.cache import get_or_create_entry
from yarnsniff.lab.commands import run_command

from .recorder import Scenario, build_jar

VERSION = "2.4.0"
SOURCE = Path(__file__).with_name("jobs") / "FlinkJob.java"
PROPERTIES = {
    "jobmanager.memory.process.size": "768m",
    "taskmanager.memory.process.size": "1024m",
    "yarn.application-attempts": 1,
    "env.java.opts.all": "--add-opens=java.base/java.util=ALL-UNNAMED",
}
LOG4J = """\
rootLogger.level = INFO
rootLogger.appenderRef.file.ref = file
appender.file.name = file
appender.file.type = File
appender.file.fileName = ${sys:log.file}
appender.file.layout.type = PatternLayout
appender.file.layout.pattern = %d %p %c{1}: %m%n
"""


def fetch_jars():
    """Return the directory of Flink's runtime and logging jars, downloading them on first use."""

    def download(directory):
        package_directory = directory.with_name("package")
        requirement = f"apache-flink-libraries=={VERSION}"
        run_command([sys.executable, "-m", "pip", "install", "--target", package_directory, requirement])
        for pattern in ("flink-dist*.jar", "log4j*.jar"):
            for jar in package_directory.glob(f"pyflink/lib/{pattern}"):
                shutil.move(jar, directory)

    return get_or_create_entry(f"flink-{VERSION}", download)


def submit(cluster, behaviour, **options):
    conf_dir = cluster.directory / "flink-conf"
    conf_dir.mkdir(exist_ok=True)
    properties = PROPERTIES | {"yarn.staging-directory": f"file://{cluster.directory}/flink-staging"}
    (conf_dir / "config.yaml").write_text("".join(f"{key}: {value}\n" for key, value in properties.items()))
    (conf_dir / "log4j.properties").write_text(LOG4J)
    jars = sorted(fetch_jars().glob("flink-dist*.jar"))
    return cluster.start_java(
        *("org.apache.flink.client.cli.CliFrontend", "run", "--target", "yarn-application"),
        *("--class", "FlinkJob", build_jar(cluster, SOURCE, jars), behaviour),
        classpath=jars,
        env={"FLINK_CONF_DIR": str(conf_dir), "FLINK_LIB_DIR": str(fetch_jars())},
        **options,
    )


SCENARIOS = [
    Scenario(
        "flink-healthy", "A bounded job runs on one TaskManager", None, partial(submit, behaviour="print")
    ),
    Scenario(
        "flink-main-exception",
        "The application's main method throws in the JobManager",
        "No data for required key 'bootstrap.servers'",
        partial(submit, behaviour="main-exception"),
    ),
    Scenario(
        "flink-taskmanager-over-memory-limit",
        "A TaskManager's native memory exceeds its container, and the NodeManager kills it",
        "beyond the 'PHYSICAL' memory limit",
        partial(submit, behaviour="task-native-memory"),
    ),
]
