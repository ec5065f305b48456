"""Start real Hadoop YARN daemons of any release, from Maven Central's jars. See docs/lab.md."""

from yarnsniff.lab.cluster import Cluster
from yarnsniff.lab.configuration import parse_property
from yarnsniff.lab.errors import LabError

__all__ = ["Cluster", "LabError", "parse_property"]
