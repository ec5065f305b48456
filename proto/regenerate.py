"""Regenerates proto/ERA/ and yarnsniff/schema/eras/ from the jars of Hadoop and Tez, which Maven fetches.

Usage: python proto/regenerate.py DIRECTORY_FOR_THE_JARS
"""

import shutil
import sys
from pathlib import Path

from yarnsniff.lab.releases import format_pom, run_maven
from yarnsniff.schema import Schema
from yarnsniff.schema.importer.jars import read_release
from yarnsniff.schema.importer.pipeline import build_schema_file, write_proto_files

PROTO = Path(__file__).resolve().parent
PACKAGED = PROTO.parent / "yarnsniff" / "schema" / "eras"

# The first release of an era decides. The others add what it no longer has.
RELEASES = {
    "v9": "3.5.0 3.4.2 3.3.6 3.2.4 3.1.4 3.0.3 2.10.2 2.9.2 2.8.5 2.7.7 2.6.5 2.5.2 2.4.1 2.3.0 2.2.0",
    "2.0.3": "2.0.6-alpha 2.0.5-alpha 2.0.4-alpha 2.0.3-alpha",
    "0.23.5": "0.23.11 0.23.9 0.23.7 0.23.6 0.23.5",
    "2.0.2": "2.0.2-alpha 0.23.4 0.23.3",
    "2.0.0": "2.0.1-alpha 2.0.0-alpha 0.23.1",
}
# Frameworks that define Hadoop RPC protocols of their own, as GROUP:ARTIFACT:VERSION.
FRAMEWORKS = {"v9": ["org.apache.tez:tez-api:0.10.5"]}
COMMON_MODULES = (
    "common hdfs mapreduce-client-common yarn-api yarn-common yarn-server-common yarn-server-nodemanager"
)
ARTIFACT_ITEM = (
    "<artifactItem><groupId>{}</groupId><artifactId>{}</artifactId><version>{}</version></artifactItem>"
)


def list_artifacts(release: str) -> list[str]:
    """Return the artifacts of a Hadoop release that have descriptors and are on Maven Central."""
    major, minor = map(int, release.split(".")[:2])
    optional = {
        "hdfs-client": (major, minor) >= (2, 8),
        "hdfs-rbf": release in ("3.3.6", "3.4.2"),
        "yarn-server-resourcemanager": release not in ("0.23.3", "0.23.4", "0.23.9", "0.23.11"),
    }
    modules = [*COMMON_MODULES.split(), *filter(optional.get, optional)]
    return [f"org.apache.hadoop:hadoop-{module}:{release}" for module in modules]


def list_sources(era: str) -> list[list[str]]:
    """Return the artifacts of each Hadoop release and framework of `era`, in order of precedence."""
    return [
        *map(list_artifacts, RELEASES[era].split()),
        *([artifact] for artifact in FRAMEWORKS.get(era, ())),
    ]


def fetch_jars(jar_directory: Path) -> None:
    artifacts = [artifact for era in RELEASES for source in list_sources(era) for artifact in source]
    items = "".join(ARTIFACT_ITEM.format(*artifact.split(":")) for artifact in artifacts)
    pom = format_pom(
        "<build><plugins><plugin><artifactId>maven-dependency-plugin</artifactId>"
        f"<configuration><artifactItems>{items}</artifactItems></configuration></plugin></plugins></build>"
    )
    jar_directory.mkdir(parents=True, exist_ok=True)
    run_maven("copy", pom, jar_directory)


def regenerate_era(era: str, jar_directory: Path) -> None:
    releases = [
        read_release(jar_directory / "{1}-{2}.jar".format(*artifact.split(":")) for artifact in source)
        for source in list_sources(era)
    ]
    data = build_schema_file(releases)
    (PACKAGED / f"{era}.schema").write_bytes(data)
    shutil.rmtree(PROTO / era, ignore_errors=True)
    write_proto_files(Schema(data, era), PROTO / era)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    jar_directory = Path(sys.argv[1], "jars").absolute()
    fetch_jars(jar_directory)
    for era in RELEASES:
        regenerate_era(era, jar_directory)
