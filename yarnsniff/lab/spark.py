"""Set up a cluster's Spark client from the installed pyspark package."""

import importlib.util
import sys
from pathlib import Path

from yarnsniff.lab.errors import LabError

# Small and quick to start. `--conf` and the other options of spark-submit override these.
DEFAULT_PROPERTIES = {
    "spark.master": "yarn",
    "spark.submit.deployMode": "cluster",
    "spark.driver.memory": "512m",
    "spark.executor.memory": "512m",
    "spark.executor.instances": "1",
    "spark.ui.enabled": "false",
}


def find_home() -> Path:
    """Return the directory of the pyspark package, which is a SPARK_HOME with YARN support."""
    specification = importlib.util.find_spec("pyspark")
    if not (specification and specification.origin):
        raise LabError("the lab needs pyspark to run Spark: pip install 'yarnsniff[spark]'")
    return Path(specification.origin).parent


def install_client(cluster_directory: Path) -> dict[str, str]:
    """Link Spark and Python into `cluster_directory`, and return the environment of spark-submit.

    The links keep the paths of the user's own installation out of launch commands, and so out of captures.
    """
    home, conf_dir = cluster_directory / "spark", cluster_directory / "conf"
    if not home.exists():
        home.symlink_to(find_home())
        (cluster_directory / "bin/python3").symlink_to(sys.executable)
        properties = DEFAULT_PROPERTIES | {
            "spark.yarn.jars": f"local:{home}/jars/*",
            "spark.yarn.stagingDir": f"file://{cluster_directory}/spark-staging",
        }
        lines = [f"{key} {value}\n" for key, value in properties.items()]
        (conf_dir / "spark-defaults.conf").write_text("".join(lines))
    return {"SPARK_HOME": str(home), "SPARK_CONF_DIR": str(conf_dir), "HADOOP_CONF_DIR": str(conf_dir)}
