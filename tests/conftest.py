import importlib.util
import os
import shutil
import signal

import pytest
from hypothesis import HealthCheck, settings

from yarnsniff.lab import jvm

pytest_plugins = ["tests.lab.fixtures"]

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# A background job ignores Ctrl-C, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


def available(thing):
    if thing == "root":
        return os.geteuid() == 0
    if thing == "jdk17":
        return jvm.find_home() is not None
    if thing.startswith("module:"):
        return importlib.util.find_spec(thing.removeprefix("module:")) is not None
    return shutil.which(thing) is not None


def pytest_runtest_setup(item):
    missing = [thing for mark in item.iter_markers("needs") for thing in mark.args if not available(thing)]
    if missing:
        pytest.skip(f"needs {', '.join(missing)}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("YARNSNIFF_NO_SKIPS"):
        report.outcome = "failed"
        report.longrepr = f"skipped, although YARNSNIFF_NO_SKIPS is set: {report.longrepr[2]}"
    return report
