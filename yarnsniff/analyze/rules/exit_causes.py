"""The table that maps a container's exit status and its NodeManager's diagnostics to a finding type."""

import re
from typing import NamedTuple

from yarnsniff.analyze.cause_line import get_daemon_text
from yarnsniff.analyze.findings import FindingType, Severity
from yarnsniff.analyze.rules.rule import CausePattern, match_cause
from yarnsniff.yarn.exit_status import (
    STOP_SIGNAL_STATUSES,
    ContainerExitStatus,
    ShellExitStatus,
    SignalExitStatus,
)

MEMORY_KILL = FindingType(
    "memory-kill",
    Severity.ERROR,
    "Killed for memory",
    "Request larger containers, or reserve more memory outside the heap.",
)
LOCALIZATION_FAILED = FindingType(
    "localization-failed",
    Severity.ERROR,
    "Localization failed",
    "Check that the node can read the file as the application's user, and has free space in its local-dirs.",
)
PREEMPTION = FindingType(
    "preemption",
    Severity.WARNING,
    "Containers preempted",
    "The queue was over its guaranteed share: check its capacity, and which queue reclaimed the resources.",
)
UNUSED = FindingType(
    "containers-unused",
    Severity.WARNING,
    "Containers never started",
    "The AM must start or release each grant: check that it lowers its ask, and can reach the node.",
)
CONTAINERS_LOST = FindingType(
    "containers-lost",
    Severity.ERROR,
    "Containers lost with their node",
    "See why the node left service: `yarn node -list -all`, then its NodeManager's log.",
)
CONTAINER_FAILED = FindingType(
    "container-failed",
    Severity.ERROR,
    "Container failed",
    "Read its output with {logs}.",
)

_FETCH_FAILURES = (
    CausePattern(
        r"User \S+ not found|Requested user \S+ is ",
        LOCALIZATION_FAILED.with_advice("Check the user's account on that node, and container-executor.cfg."),
    ),
    CausePattern(
        r"changed on src filesystem",
        LOCALIZATION_FAILED.with_advice(
            "The file was replaced after submission: give each run its own copy."
        ),
    ),
    CausePattern(
        r"FileNotFound|does not exist|No such file",
        LOCALIZATION_FAILED.with_advice(
            "Check that the file exists, on a file system that every node can reach."
        ),
    ),
    CausePattern("", LOCALIZATION_FAILED),
)


class ExitCause(NamedTuple):
    """A table row that matches an exit if both `statuses` and `pattern` do."""

    statuses: tuple[int, ...]  # empty matches any status
    pattern: str  # searched in the daemon's part of the diagnostics
    finding_type: FindingType | None  # None if the exit is no failure
    summary: str = ""


_ANY_STATUS = ()
# Old releases give these for most causes. Any other positive status is the program's own.
_STOPPED = (ContainerExitStatus.ABORTED, ContainerExitStatus.INVALID, *STOP_SIGNAL_STATUSES)
_VIRTUAL_MEMORY_KILL = (
    MEMORY_KILL.with_advice(
        "Raise yarn.nodemanager.vmem-pmem-ratio, or set yarn.nodemanager.vmem-check-enabled false."
    ),
    "was killed for exceeding its virtual memory limit",
)
_PHYSICAL_MEMORY_KILL = (MEMORY_KILL, "was killed for exceeding its physical memory limit")

# The first matching row applies. Old releases show most causes only in the diagnostics.
EXIT_CAUSES = (
    ExitCause((ContainerExitStatus.SUCCESS,), "", None),
    ExitCause((ContainerExitStatus.KILLED_EXCEEDED_VMEM,), "", *_VIRTUAL_MEMORY_KILL),
    ExitCause(_STOPPED, r"beyond (the 'VIRTUAL'|virtual) memory", *_VIRTUAL_MEMORY_KILL),
    ExitCause((ContainerExitStatus.KILLED_EXCEEDED_PMEM,), "", *_PHYSICAL_MEMORY_KILL),
    ExitCause(_STOPPED, r"beyond (the 'PHYSICAL' |physical )?memory.limit", *_PHYSICAL_MEMORY_KILL),
    ExitCause((ContainerExitStatus.PREEMPTED,), "", PREEMPTION, "was preempted"),
    ExitCause(_STOPPED, r"Container preempted", PREEMPTION, "was preempted"),
    ExitCause(
        (ContainerExitStatus.KILLED_BY_CONTAINER_SCHEDULER,),
        "",
        PREEMPTION.with_advice(
            "It was opportunistic, and the node needed its resources or its queue was full."
        ),
        "was killed by its node's scheduler",
    ),
    ExitCause(_STOPPED, r"expired since it was unused", UNUSED, "was granted, never started, and expired"),
    ExitCause(
        _STOPPED, r"\*lost\* node", CONTAINERS_LOST, "was aborted because its node is lost or unhealthy"
    ),
    ExitCause(
        (ContainerExitStatus.DISKS_FAILED,),
        "",
        CONTAINERS_LOST,
        "could not start because too many of its node's disks failed",
    ),
    ExitCause(
        (ContainerExitStatus.KILLED_FOR_EXCESS_LOGS,),
        "",
        CONTAINER_FAILED,
        "was killed because its logs grew too large",
    ),
    # These exits were requested. If a failure caused the request, that failure has its own finding.
    ExitCause(
        (
            ContainerExitStatus.KILLED_BY_APPMASTER,
            ContainerExitStatus.KILLED_BY_RESOURCEMANAGER,
            ContainerExitStatus.KILLED_AFTER_APP_COMPLETION,
        ),
        "",
        None,
    ),
    ExitCause((ContainerExitStatus.ABORTED, ContainerExitStatus.INVALID), r"^$", None),
    ExitCause((ContainerExitStatus.ABORTED,), r"released by application|of a completed application", None),
    ExitCause(
        _STOPPED,
        r"(?i)killed by (the )?(ApplicationMaster|ResourceManager)|killed on application-finish",
        None,
    ),
    ExitCause((ContainerExitStatus.INVALID,), r"^\S* ?\S*Container is killed before being launched", None),
    ExitCause(
        (ContainerExitStatus.INVALID,),
        "",
        LOCALIZATION_FAILED,
        "never ran, because its localization failed",
    ),
    ExitCause((ContainerExitStatus.ABORTED,), "", CONTAINER_FAILED, "was aborted by YARN"),
    ExitCause(
        (SignalExitStatus.SIGKILL,),
        "",
        CONTAINER_FAILED.with_advice(
            "Look for the kernel's OOM killer in the node's dmesg, and at cgroup memory limits."
        ),
        "was killed by SIGKILL (exit status {status})",
    ),
    ExitCause(
        (SignalExitStatus.SIGTERM,), "", CONTAINER_FAILED, "was terminated by SIGTERM (exit status {status})"
    ),
    ExitCause(
        (SignalExitStatus.SIGABRT,),
        "",
        CONTAINER_FAILED.with_advice("Look for hs_err_pid*.log among its logs."),
        "aborted (exit status {status})",
    ),
    ExitCause(
        (ShellExitStatus.NOT_EXECUTABLE, ShellExitStatus.COMMAND_NOT_FOUND),
        "",
        CONTAINER_FAILED.with_advice("Check the command, JAVA_HOME and the file's permissions on that node."),
        "could not run its command (exit status {status})",
    ),
    ExitCause(_ANY_STATUS, "", CONTAINER_FAILED, "exited with status {status}"),
)


def find_exit_cause(exit_status: int, diagnostics: str) -> ExitCause:
    """Return the first row of EXIT_CAUSES that matches. The tail of the program's log is not searched."""
    text = " ".join(get_daemon_text(diagnostics[:4000]).split())
    cause = next(
        cause
        for cause in EXIT_CAUSES
        if (not cause.statuses or exit_status in cause.statuses) and re.search(cause.pattern, text)
    )
    is_fetch_failure = cause.finding_type is LOCALIZATION_FAILED
    return cause._replace(finding_type=find_fetch_failure_type(text)) if is_fetch_failure else cause


def find_fetch_failure_type(message: str) -> FindingType:
    finding_type = match_cause(message, _FETCH_FAILURES).finding_type
    assert finding_type
    return finding_type
