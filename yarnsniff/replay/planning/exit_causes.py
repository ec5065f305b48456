"""Reads the cause of a container's exit from its diagnostics: its program, a resource or the node."""

import re
from enum import Enum, auto

from yarnsniff.yarn.containers import ContainerHistory
from yarnsniff.yarn.exit_status import ContainerExitStatus


class SourceFault(Enum):
    """A defect of a resource's source file."""

    MISSING = auto()
    MODIFIED = auto()  # its modification time is not the declared one
    NOT_PUBLIC = auto()


_URL = r"([^\n]{1,1024}?)"
# The messages of FSDownload, and of the local, HDFS and object store file systems.
_SOURCE_FAULT_PATTERNS = (
    (SourceFault.MISSING, re.compile(rf"File {_URL} does not exist")),
    (SourceFault.MISSING, re.compile(rf"(?m)(?:File does not exist|No such file or directory): {_URL}$")),
    (SourceFault.MODIFIED, re.compile(rf"Resource {_URL} changed on src filesystem")),
    (SourceFault.NOT_PUBLIC, re.compile(rf"Resource {_URL} is not publicly accessible")),
)
_NODE_DIRECTORY = re.compile(r"/(?:usercache|filecache|nmPrivate)/")
# Failures that come from a resource's content, or from the file system that has it.
_SOURCE_ERROR = re.compile(
    r"AccessControlException|InvalidToken|BlockMissingException|ChecksumException|StandbyException"
    r"|ConnectException|UnknownHostException|SocketTimeoutException|ZipException|Error untarring|gzip: "
)
# The commands with which launch_container.sh links resources, and bash's own errors in that script.
_LINK_ERROR = re.compile(r"(?:prelaunch\.err :\n|exitCode=\d+: )(?:ln|mkdir): ")
_SCRIPT_ERROR = re.compile(r"launch_container\.sh: line \d+: ")
_LAUNCH_EXIT_CODE = re.compile(r"(?m)^Exit code: (\d{1,3})$")


def has_failed_localization(history: ContainerHistory) -> bool:
    """Return True if the container ended before its launch."""
    return history.exit is not None and history.exit.status == ContainerExitStatus.INVALID


def find_source_faults(history: ContainerHistory) -> dict[str, SourceFault]:
    """Return the fault of each source that failed the container's localization, by URL or path.

    A missing file in the node's own directories is the node's failure, and is not included.
    """
    diagnostics = _get_diagnostics(history) if has_failed_localization(history) else ""
    return {
        url: fault
        for fault, pattern in _SOURCE_FAULT_PATTERNS
        for url in pattern.findall(diagnostics)
        if not _NODE_DIRECTORY.search(url)
    }


def has_source_error(history: ContainerHistory) -> bool:
    """Return True if a resource's content or file system failed the container's localization."""
    return has_failed_localization(history) and bool(_SOURCE_ERROR.search(_get_diagnostics(history)))


def has_link_error(history: ContainerHistory) -> bool:
    """Return True if the node's launch script failed to link a resource, so the program never ran."""
    return _has_failed_process(history) and bool(_LINK_ERROR.search(_get_diagnostics(history)))


def has_script_error(history: ContainerHistory) -> bool:
    """Return True if bash rejected a line of the node's launch script, such as a variable's `export`."""
    return _has_failed_process(history) and bool(_SCRIPT_ERROR.search(_get_diagnostics(history)))


def list_failed_launches(diagnostics: str) -> list[int]:
    """Return the exit status of each launch that failed according to a container's `diagnostics`."""
    return [int(status) for status in _LAUNCH_EXIT_CODE.findall(diagnostics)]


def _has_failed_process(history: ContainerHistory) -> bool:
    return history.exit is not None and history.exit.status > 0


def _get_diagnostics(history: ContainerHistory) -> str:
    return history.exit.diagnostics if history.exit else ""
