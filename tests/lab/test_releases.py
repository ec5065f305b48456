"""Release selection, and the errors for a missing tool or an unknown release."""

import pytest

from yarnsniff import YarnsniffError
from yarnsniff.lab import Cluster, jvm
from yarnsniff.lab.releases import fetch_jars, find_examples_release

# Maven 3.10's output for a release that does not exist.
MAVEN_OUTPUT = (
    "[ERROR] Failed to execute goal on project lab: Could not collect dependencies\n"
    "[ERROR] \tCould not find artifact org.apache.hadoop:hadoop-auth:jar:3.9.9 in central"
)


@pytest.fixture
def empty_machine(tmp_path, monkeypatch):
    """An empty cache, and an empty directory as the only one on the PATH."""
    monkeypatch.setenv("YARNSNIFF_LAB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PATH", str(tmp_path))
    return tmp_path


@pytest.mark.parametrize(
    ("release", "expected"), [("2.7.7", "2.7.7"), ("2.8.5", "2.7.7"), ("3.3.6", "2.10.2"), ("3.5.0", "3.4.2")]
)
def test_find_examples_release_returns_newest_up_to_release(release, expected):
    assert find_examples_release(release) == expected


def test_start_without_jdk_names_package_to_install(empty_machine, monkeypatch):
    monkeypatch.delenv("JAVA_HOME", raising=False)
    monkeypatch.setattr(jvm, "JDK_DIRECTORY", empty_machine)
    with pytest.raises(YarnsniffError, match=r"\A.*apt install openjdk-17-jdk-headless.*\Z"):
        Cluster().start()


def test_fetch_jars_without_maven_names_package_to_install(empty_machine):
    with pytest.raises(YarnsniffError, match=r"\A.*apt install maven.*\Z"):
        fetch_jars("3.4.2")


def test_fetch_jars_of_unknown_release_raises_one_line_and_caches_nothing(empty_machine):
    maven = empty_machine / "mvn"
    maven.write_text(f"#!/bin/sh\necho '{MAVEN_OUTPUT}'\nexit 1\n")
    maven.chmod(0o755)
    with pytest.raises(YarnsniffError, match=r"\AMaven found no jars of Hadoop 3\.9\.9.*\Z"):
        fetch_jars("3.9.9")
    assert not list(empty_machine.glob("cache/hadoop-*"))
