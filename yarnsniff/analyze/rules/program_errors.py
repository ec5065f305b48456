"""Advice for the errors that programs commonly state. A quoted error never selects the finding's name."""

import re

from yarnsniff.analyze.findings import FindingType
from yarnsniff.analyze.rules.frameworks import Process

HEAP_ERROR = r"OutOfMemoryError: (Java heap space|GC overhead limit)"

_ADVICE = (
    (
        r"OutOfMemoryError: (Direct buffer|Cannot reserve|Metaspace)",
        "Raise that JVM limit, not the heap size.",
    ),
    (r"unable to create (new )?native thread", "Check the thread count, and the user's process limit."),
    (
        r"UnsupportedClassVersionError",
        "Compile for the nodes' Java version, or set the containers' JAVA_HOME.",
    ),
    (
        r"ClassNotFoundException|NoClassDefFoundError|Could not find or load main class",
        "Check the class name, and that its jar is shipped and on the container's class path.",
    ),
    (
        r"NoSuch(Method|Field)Error|AbstractMethodError|IncompatibleClassChangeError",
        "Two versions of a library conflict: compare the application's jars with the cluster's.",
    ),
    (
        r"ModuleNotFoundError|ImportError",
        "Install the module on every node, or ship it with --py-files or --archives.",
    ),
    (
        r"Unrecognized (VM )?option|Invalid [a-z ]+ size|Error opening zip file or JAR manifest",
        "The JVM did not start: check its options against the Java version and the files of that node.",
    ),
    (r"Cannot run program", "Check that the program exists on every node, or is shipped under that path."),
    (
        r"User application exited with (status )?\d",
        "A Python or R driver writes its error to stdout, which YARN does not send: read {logs}.",
    ),
    (r"^User \S+ not found", "Create the user on every node, or repair the node's LDAP or SSSD lookup."),
    (
        r"^Requested user \S+ is (not whitelisted|banned)",
        "Check min.user.id, allowed.system.users and banned.users in container-executor.cfg.",
    ),
    (r"No space left on device", "Free space in that node's yarn.nodemanager.local-dirs and log-dirs."),
)


def get_heap_advice(process: Process | None) -> str:
    setting = process.heap_setting if process else "-Xmx and the container's size"
    return f"Raise {setting}, or hold less data in memory. Look for the OutOfMemoryError in {{logs}}."


def apply_error_advice(finding_type: FindingType, message: str, process: Process | None) -> FindingType:
    """Return `finding_type` with the advice for the error in `message`, if it is a known one."""
    if re.search(HEAP_ERROR, message):
        return finding_type.with_advice(get_heap_advice(process))
    advice = next((advice for pattern, advice in _ADVICE if re.search(pattern, message)), None)
    return finding_type.with_advice(advice) if advice else finding_type
