"""Find the JDK, and build JVM options, classpaths and compiled classes for a Hadoop release."""

import hashlib
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from yarnsniff.lab.cache import get_or_create_entry
from yarnsniff.lab.commands import run_command
from yarnsniff.lab.errors import LabError
from yarnsniff.lab.releases import fetch_jars

JDK_DIRECTORY = Path("/usr/lib/jvm")

# For every JVM of a cluster, containers included.
OPTIONS = [
    "-XX:TieredStopAtLevel=1",
    "-XX:+UseSerialGC",
    "-XX:-UsePerfData",
    "-XX:+IgnoreUnrecognizedVMOptions",
    # Keeps exception messages on the wire equal to those of Java 8, which most clusters run.
    "-XX:-ShowCodeDetailsInExceptionMessages",
    "-Djava.net.preferIPv4Stack=true",
    # Hadoop before 3.5 uses JDK internals that Java 17 encapsulates.
    "--add-opens=java.base/java.lang=ALL-UNNAMED",
    "--add-opens=java.security.jgss/sun.security.krb5=ALL-UNNAMED",
    "--add-opens=java.base/sun.net.dns=ALL-UNNAMED",
    "--add-opens=java.base/sun.net.util=ALL-UNNAMED",
]
# These reduce the CPU time of a daemon's start-up.
DAEMON_OPTIONS = [
    "-XX:+UnlockDiagnosticVMOptions",
    "-XX:-BytecodeVerificationRemote",
    "-Xms256m",
    "-Dguice_include_stack_traces=OFF",
    "-Dcom.sun.xml.bind.v2.bytecode.ClassTailor.noOptimize=true",
]


def find_home() -> Path | None:
    """Return the home directory of a JDK 17, or None.

    Hadoop up to 3.4.2 calls Subject.getSubject, which throws on Java 25.
    """
    candidates = [Path(java_home)] if (java_home := os.environ.get("JAVA_HOME")) else []
    if javac := shutil.which("javac"):
        candidates.append(Path(javac).resolve().parents[1])
    return next(filter(_is_jdk_17, [*candidates, *sorted(JDK_DIRECTORY.glob("*"))]), None)


def _is_jdk_17(directory: Path) -> bool:
    release_file = directory / "release"
    return (
        (directory / "bin/javac").exists()
        and release_file.exists()
        and 'JAVA_VERSION="17' in release_file.read_text()
    )


def get_home() -> Path:
    """Return the home directory of a JDK 17. Raise LabError if there is none."""
    if home := find_home():
        return home
    raise LabError(
        "the lab needs JDK 17: install it (on Debian, apt install openjdk-17-jdk-headless) or set JAVA_HOME"
    )


def build_classpath(release: str) -> str:
    """Return the jars of `release` in sorted order; a class archive is valid for one order only."""
    return os.pathsep.join(map(str, sorted(fetch_jars(release).glob("*.jar"))))


def build_cache_key(release: str) -> str:
    """Return a name that changes whenever the JDK or the jars of `release` change."""
    jdk_digest = hashlib.sha256((get_home() / "release").read_bytes()).hexdigest()[:8]
    return f"{fetch_jars(release).name}-{jdk_digest}"


def compile_java(release: str, sources: Sequence[Path], classpath: Sequence[Path] = ()) -> Path:
    """Compile `sources` against `classpath` and the jars of `release`, and return the cached classes."""
    digest = hashlib.sha256(b"".join(Path(source).read_bytes() for source in sources)).hexdigest()[:16]
    javac = [get_home() / "bin/javac", "-J-XX:TieredStopAtLevel=1", "-J-XX:+UseSerialGC", "-proc:none"]
    full_classpath = os.pathsep.join([*map(str, classpath), build_classpath(release)])
    arguments = ["-nowarn", "-encoding", "UTF-8", "-cp", full_classpath, *sources]
    return get_or_create_entry(
        f"classes/{build_cache_key(release)}-{digest}",
        lambda directory: run_command([*javac, *arguments, "-d", directory]),
    )
