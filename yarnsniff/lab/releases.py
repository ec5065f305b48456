"""The jars of each Hadoop release, downloaded with Maven into the lab's cache."""

import hashlib
import os
import re
from pathlib import Path

from yarnsniff.lab.cache import get_or_create_entry
from yarnsniff.lab.commands import run_command
from yarnsniff.lab.errors import LabError

type Version = tuple[int, ...]

# The first and last release of each line from 2.6 on. benchmarks/lab_releases.py verifies them.
VERIFIED_RELEASES = (
    *("2.6.0", "2.6.5", "2.7.0", "2.7.7", "2.8.0", "2.8.5", "2.9.0", "2.9.2", "2.10.0", "2.10.2"),
    *("3.0.0", "3.0.3", "3.1.0", "3.1.4", "3.2.0", "3.2.4", "3.3.0", "3.3.6", "3.4.0", "3.4.3", "3.5.0"),
)
RELEASE_HINT = f"use a version on Maven Central, such as 2.7.7 or {VERIFIED_RELEASES[-1]}"

# POMs before 2.1 declare no usable dependencies, so every third-party jar is listed.
LEGACY_LIBRARIES = """
aopalliance:aopalliance:1.0 asm:asm:3.1 com.google.guava:guava:11.0.2 com.google.inject:guice:3.0
com.google.inject.extensions:guice-servlet:3.0 com.google.protobuf:protobuf-java:2.4.0a
com.sun.jersey:jersey-core:1.8 com.sun.jersey:jersey-json:1.8 com.sun.jersey:jersey-server:1.8
com.sun.jersey.contribs:jersey-guice:1.8 com.sun.xml.bind:jaxb-impl:2.2.3-1
com.thoughtworks.paranamer:paranamer:2.3 commons-cli:commons-cli:1.2 commons-codec:commons-codec:1.4
commons-collections:commons-collections:3.2.1 commons-configuration:commons-configuration:1.6
commons-httpclient:commons-httpclient:3.1 commons-io:commons-io:2.1 commons-lang:commons-lang:2.5
commons-logging:commons-logging:1.1.1 commons-net:commons-net:3.1 javax.inject:javax.inject:1
javax.servlet:servlet-api:2.5 javax.servlet.jsp:jsp-api:2.1 log4j:log4j:1.2.17
org.apache.avro:avro:1.5.3 org.apache.commons:commons-math:2.1
org.codehaus.jackson:jackson-core-asl:1.8.8 org.codehaus.jackson:jackson-jaxrs:1.7.1
org.codehaus.jackson:jackson-mapper-asl:1.8.8 org.codehaus.jackson:jackson-xc:1.7.1
org.codehaus.jettison:jettison:1.1 org.jboss.netty:netty:3.2.3.Final org.mortbay.jetty:jetty:6.1.26
org.mortbay.jetty:jetty-util:6.1.26 org.slf4j:slf4j-api:1.6.1 org.slf4j:slf4j-log4j12:1.6.1
tomcat:jasper-runtime:5.5.23 xmlenc:xmlenc:0.52 javax.xml.bind:jaxb-api:2.2.2 javax.activation:activation:1.1
"""

# Hadoop modules, without their "hadoop-" prefix.
SHELL_MODULE = "yarn-applications-distributedshell"
EXAMPLES_MODULE = "mapreduce-examples"
LEGACY_NM_MODULES = "annotations auth common yarn-api yarn-common yarn-server-common yarn-server-nodemanager"
LEGACY_RM_MODULES = "yarn-server-resourcemanager yarn-server-web-proxy"
# "auth" is first so that Maven selects the HTTP client version that Hadoop 2.7 ships.
YARN_MODULES = (
    "auth common yarn-client yarn-server-resourcemanager yarn-server-nodemanager "
    "mapreduce-client-jobclient mapreduce-client-app"
)
# (first version, first version excluded, modules)
MODULES_BY_VERSION: list[tuple[Version, Version, str]] = [
    ((0,), (2, 1), LEGACY_NM_MODULES),
    ((0,), (0, 23, 11), LEGACY_RM_MODULES),  # 0.23.11's ResourceManager was never published
    ((2,), (2, 1), LEGACY_RM_MODULES),
    ((2, 0, 2), (2, 1), "yarn-client"),
    ((2, 1), (99,), YARN_MODULES),
    ((2, 9), (99,), "yarn-server-timelineservice"),  # the ResourceManager does not start without it
    # WebHDFS, which replay's download stub serves, moved to hdfs-client in 2.8.
    ((2, 1), (2, 8), "hdfs"),
    ((2, 8), (99,), "hdfs-client"),
]
JOB_MODULES = f"{SHELL_MODULE} {EXAMPLES_MODULE}"
EXTRA_MODULES = {
    "2.0.5-alpha": SHELL_MODULE,
    "2.2.0": JOB_MODULES,
    "2.7.7": JOB_MODULES,
    "2.10.2": JOB_MODULES,
    "3.4.2": JOB_MODULES,
    "3.5.0": "hdfs mapreduce-client-hs",  # only for their protobuf descriptors
}

# Jetty 9.3 before this release cannot parse a Java version of four numbers, such as 17.0.4.1.
JETTY_UTIL = "org.eclipse.jetty:jetty-util:9.3.30.v20211001"
# Libraries that a release needs to run on JDK 17: (first version, first version excluded, artifacts)
JDK_17_LIBRARIES: list[tuple[Version, Version, str]] = [
    ((3, 0), (3, 3), "javax.activation:activation:1.1.1"),  # removed from the JDK in Java 11
    ((3, 0), (3, 1, 4), JETTY_UTIL),
    ((3, 2), (3, 2, 2), JETTY_UTIL),
]
# Old releases depend on the JDK's tools.jar, which Java 9 removed.
TOOLS_JAR_EXCLUSION = (
    "<exclusions><exclusion><groupId>jdk.tools</groupId><artifactId>jdk.tools</artifactId>"
    "</exclusion></exclusions>"
)
MISSING_HADOOP_ARTIFACT = re.compile(
    r"Could not find artifact org\.apache\.hadoop:|org\.apache\.hadoop:\S+ was not found"
)


def parse_version(release: str) -> Version:
    """Return the numbers of `release`: `(2, 0, 5)` for "2.0.5-alpha"."""
    match = re.fullmatch(r"(\d{1,4})\.(\d{1,4})\.(\d{1,4})(-\w{1,20})?", release, re.ASCII)
    if not match:
        raise LabError(f"{release!r} is not a Hadoop release: {RELEASE_HINT}")
    return tuple(int(number) for number in match.groups()[:3])


def is_legacy(release: str) -> bool:
    """Return True if `release` predates RPC version 9."""
    return parse_version(release) < (2, 1)


def _select_rows(table: list[tuple[Version, Version, str]], release: str) -> list[str]:
    """Return the names in the rows of `table` whose version range contains `release`."""
    version = parse_version(release)
    return [name for start, end, names in table if start <= version < end for name in names.split()]


def list_modules(release: str) -> list[str]:
    """Return the Hadoop modules that the lab downloads for `release`."""
    return _select_rows(MODULES_BY_VERSION, release) + EXTRA_MODULES.get(release, "").split()


def find_examples_release(release: str) -> str:
    """Return the newest release up to `release` whose MapReduce examples the lab downloads."""
    candidates = [
        candidate
        for candidate in EXTRA_MODULES
        if EXAMPLES_MODULE in list_modules(candidate) and parse_version(candidate) <= parse_version(release)
    ]
    return max(candidates, key=parse_version)


def fetch_jars(release: str) -> Path:
    """Return the directory of the jars of `release`, downloading them on first use."""
    pom = _build_pom(release)
    digest = hashlib.sha256(pom.encode()).hexdigest()[:8]  # a changed jar list invalidates the entry
    return get_or_create_entry(
        f"hadoop-{release}-{digest}", lambda directory: _download_release(release, pom, directory)
    )


def fetch_module_jar(release: str, module: str) -> Path:
    """Return the jar of one Hadoop module. Raise LabError if the lab has none for `release`."""
    jar = fetch_jars(release) / f"hadoop-{module}-{release}.jar"
    if not jar.exists():
        raise LabError(f"the lab has no hadoop-{module} for {release}")
    return jar


def _build_pom(release: str) -> str:
    artifacts = [f"org.apache.hadoop:hadoop-{module}:{release}" for module in list_modules(release)]
    if is_legacy(release):
        items = _format_artifacts("artifactItem", artifacts + LEGACY_LIBRARIES.split())
        body = (
            "<build><plugins><plugin><artifactId>maven-dependency-plugin</artifactId>"
            f"<configuration><artifactItems>{items}</artifactItems></configuration>"
            "</plugin></plugins></build>"
        )
    else:
        artifacts += _select_rows(JDK_17_LIBRARIES, release)
        body = format_dependencies(artifacts, TOOLS_JAR_EXCLUSION)
    return format_pom(body)


def format_dependencies(artifacts: list[str], exclusions_xml: str) -> str:
    """Return the `dependencies` element for `artifacts`, each of which is GROUP:ARTIFACT:VERSION."""
    return f"<dependencies>{_format_artifacts('dependency', artifacts, exclusions_xml)}</dependencies>"


def format_pom(body: str) -> str:
    """Return a minimal POM that contains the XML `body`."""
    return (
        "<project><modelVersion>4.0.0</modelVersion><groupId>lab</groupId>"
        f"<artifactId>lab</artifactId><version>1</version>{body}</project>"
    )


def _format_artifacts(tag: str, artifacts: list[str], extra_xml: str = "") -> str:
    """Return one `tag` element for each GROUP:ARTIFACT:VERSION in `artifacts`."""
    template = "<groupId>{}</groupId><artifactId>{}</artifactId><version>{}</version>"
    return "".join(
        f"<{tag}>{template.format(*artifact.split(':'))}{extra_xml}</{tag}>" for artifact in artifacts
    )


def _download_release(release: str, pom: str, output_directory: Path) -> None:
    try:
        run_maven("copy" if is_legacy(release) else "copy-dependencies", pom, output_directory)
    except LabError as error:
        if MISSING_HADOOP_ARTIFACT.search(error.output):
            raise LabError(f"Maven found no jars of Hadoop {release}: {RELEASE_HINT}") from None
        raise


def run_maven(goal: str, pom: str, output_directory: Path) -> None:
    """Run `goal` of Maven's dependency plugin on `pom`, which is written beside `output_directory`."""
    pom_path = output_directory.with_name("pom.xml")
    pom_path.write_text(pom)
    run_command(
        ["mvn", f"dependency:{goal}", "-q", "-B", "-f", pom_path, f"-DoutputDirectory={output_directory}"],
        env={"MAVEN_OPTS": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"} | os.environ,
    )
