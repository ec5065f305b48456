"""The meaning of container exit statuses."""

import re
from enum import IntEnum


class ContainerExitStatus(IntEnum):
    """The constants of Hadoop's class of the same name. Positive statuses come from the process."""

    SUCCESS = 0
    ABORTED = -100
    DISKS_FAILED = -101
    PREEMPTED = -102
    KILLED_EXCEEDED_VMEM = -103
    KILLED_EXCEEDED_PMEM = -104
    KILLED_BY_APPMASTER = -105
    KILLED_BY_RESOURCEMANAGER = -106
    KILLED_AFTER_APP_COMPLETION = -107
    KILLED_BY_CONTAINER_SCHEDULER = -108
    KILLED_FOR_EXCESS_LOGS = -109
    INVALID = -1000  # the process never started, usually because localization failed


class SignalExitStatus(IntEnum):
    """The statuses that a shell reports for a process that a signal ended: 128 plus its number."""

    SIGABRT = 134
    SIGKILL = 137
    SIGTERM = 143


class ShellExitStatus(IntEnum):
    """The statuses that a POSIX shell reports for a command that it could not run."""

    NOT_EXECUTABLE = 126
    COMMAND_NOT_FOUND = 127


MEMORY_LIMIT_STATUSES = (ContainerExitStatus.KILLED_EXCEEDED_VMEM, ContainerExitStatus.KILLED_EXCEEDED_PMEM)
STOP_SIGNAL_STATUSES = (SignalExitStatus.SIGKILL, SignalExitStatus.SIGTERM)  # of a NodeManager's stop

_NORMAL_STATUSES = (
    ContainerExitStatus.SUCCESS,
    ContainerExitStatus.KILLED_BY_APPMASTER,
    ContainerExitStatus.KILLED_BY_RESOURCEMANAGER,
    ContainerExitStatus.KILLED_AFTER_APP_COMPLETION,
)
# A release has status ABORTED, and old releases report a requested stop with the status of its signal.
_REQUESTED_STOP = (
    r"(?i)released by application|of a completed application"
    r"|killed by (the )?(ApplicationMaster|ResourceManager)|killed on application-finish"
)

_DESCRIPTIONS: dict[int, str] = {
    ContainerExitStatus.ABORTED: "aborted or released",
    ContainerExitStatus.DISKS_FAILED: "disks failed",
    ContainerExitStatus.PREEMPTED: "preempted",
    ContainerExitStatus.KILLED_EXCEEDED_VMEM: "over its virtual memory",
    ContainerExitStatus.KILLED_EXCEEDED_PMEM: "over its physical memory",
    ContainerExitStatus.KILLED_BY_APPMASTER: "stopped by the AM",
    ContainerExitStatus.KILLED_BY_RESOURCEMANAGER: "killed by the RM",
    ContainerExitStatus.KILLED_AFTER_APP_COMPLETION: "killed after the application ended",
    ContainerExitStatus.KILLED_BY_CONTAINER_SCHEDULER: "killed by the node's scheduler",
    ContainerExitStatus.KILLED_FOR_EXCESS_LOGS: "killed for the size of its logs",
    ContainerExitStatus.INVALID: "never launched",
}


def is_normal_exit(status: int, diagnostics: str) -> bool:
    """Return True if the container succeeded, or was stopped or released on request."""
    if not diagnostics.strip() and status in (ContainerExitStatus.ABORTED, ContainerExitStatus.INVALID):
        return True
    return status in _NORMAL_STATUSES or re.search(_REQUESTED_STOP, diagnostics) is not None


def describe_exit_status(status: int) -> str:
    """Return text such as `exit -102 (preempted)`."""
    return f"exit {status}" + (f" ({_DESCRIPTIONS[status]})" if status in _DESCRIPTIONS else "")
