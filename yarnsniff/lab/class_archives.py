"""Class-data sharing archives, which spare a JVM from parsing Hadoop's classes at each start.

The first cluster of a release saves the list of classes that its daemons loaded, and the second builds
the archive from that list. A release that is started only once never pays for an archive.
"""

from collections.abc import Iterable
from pathlib import Path

from yarnsniff.lab import jvm
from yarnsniff.lab.cache import find_entry, get_or_create_entry
from yarnsniff.lab.commands import run_command

CLASS_LIST_FILE = "classes.txt"
ARCHIVE_FILE = "classes.jsa"


def get_archive_options(release: str) -> list[str]:
    """Return the JVM options that load the archive of `release`; empty if it has none."""
    directory = find_entry(f"archives/{jvm.build_cache_key(release)}")
    return [f"-XX:SharedArchiveFile={directory / ARCHIVE_FILE}"] if directory else []


def save_class_list(release: str, dump_paths: Iterable[Path]) -> None:
    """Cache the union of the files that JVMs wrote with -XX:DumpLoadedClassList, once per release."""

    def write_list(directory: Path) -> None:
        # The last line of a running JVM's file may be incomplete.
        lines = [line for path in dump_paths for line in path.read_text().splitlines()[:-1]]
        names = dict.fromkeys(line.partition(" id: ")[0] for line in lines if " source: " not in line)
        (directory / CLASS_LIST_FILE).write_text("\n".join(names) + "\n")

    get_or_create_entry(f"class-lists/{jvm.build_cache_key(release)}", write_list)


def build_archive(release: str) -> bool:
    """Build the archive of `release` unless it exists. Return False if no class list was saved yet."""
    key = jvm.build_cache_key(release)
    list_directory = find_entry(f"class-lists/{key}")
    if not list_directory:
        return False
    command = [
        *(jvm.get_home() / "bin/java", "-Xshare:dump", "-cp", jvm.build_classpath(release)),
        f"-XX:SharedClassListFile={list_directory / CLASS_LIST_FILE}",
        f"-XX:SharedArchiveFile={ARCHIVE_FILE}",
    ]
    get_or_create_entry(f"archives/{key}", lambda directory: run_command(command, cwd=directory))
    return True
