"""The lab's command line, pytest fixtures and capture recorders. See docs/lab.md."""

from yarnsniff.lab import Cluster, LabError
from yarnsniff.lab.polling import wait_for

__all__ = ["Cluster", "LabError", "wait_for"]
