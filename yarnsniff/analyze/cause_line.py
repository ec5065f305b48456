"""Finds the line that states the cause in Hadoop's diagnostics, stack traces and log tails."""

import re
from itertools import pairwise

MAX_DIAGNOSTICS_LENGTH = 64 << 10
MAX_SUMMARY_LENGTH = 240
_MAX_LINE_LENGTH = 4_000

_LOG_TAIL = re.compile(r"Last \d+ bytes of ")
_TIMESTAMP = re.compile(r"\[(?:\d{4}-\d\d-\d\d |\w{3} \w{3} \d\d )[^\]\n]{8,30}\] ?")
_LABEL = re.compile(
    r"^(?:Application \S+ failed \d+ times.{0,80}? due to |Failing this attempt\.|Diagnostics: "
    r"|Application Failure: desired.{0,99}? diagnostics = "
    r"|Application \S+ initialization failed \(exitCode=-?\d+\) with output: ?"
    r"|Exception message: ?|Shell (?:error )?output: ?|Stack trace: ?|\S*ExitCodeException[^:]{0,20}: ?)+"
)
# Lines of the NodeManager, container-executor and the JVM that say nothing about the cause.
_BOILERPLATE = re.compile(
    r"(?:Exception from container-launch|Killed by external signal|Launch container failed)?(?:\W|<masked>)*$"
    r"|Container id:|Exit code:|Container exited with a non-zero|Container killed on request"
    r"|Last \d+ bytes of|Diagnostic message from attempt|AM Container for \S+ exited with"
    r"|For more detailed output|\W*Failing the application|main : |Nonzero exit code="
    r"|(?:Getting|Creating|Writing|Launching|Changing|Inspecting|Obtaining) .{1,40}\.\.\.$"
    r"|at \S+\(|\.\.\. \d+ more|\S*(?:RemoteTrace|LocalTrace):$|at LocalTrace:"
    r"|(?:NOTE: )?Picked up |SLF4J|log4j:|WARNING: |.{0,40} VM warning: |Using Spark's default log4j"
    r"|Error: (?:Could not create the Java Virtual|A fatal exception has|A JNI error has)"
)
_LOG_LEVEL = re.compile(r"[\d/:,.T -]{17,24}(?:\[[^\]]{0,80}\] )?(TRACE|DEBUG|INFO|WARN|ERROR|FATAL) ")
_EXCEPTION = re.compile(r"(?<![\w.$])(?:[a-z]\w*\.)*[A-Z][\w$]*(?:Exception|Error)(?=: |:?$)")
_PYTHON_EXCEPTION = re.compile(r"[A-Z]\w*(?:Exception|Error): \S")
_TRACE_START = re.compile(rf"Exception in thread |Error\b|{_EXCEPTION.pattern}")
_NESTED_CAUSE = re.compile(r"(?:Caused by)?: ")
_UNCAUGHT = re.compile(r"Exception in thread \"main\"|User class threw exception|Uncaught exception|^Error\b")
_OUT_OF_MEMORY = re.compile(r"java\.lang\.OutOfMemoryError")


def get_daemon_text(diagnostics: str) -> str:
    """Return the part of `diagnostics` before the tail of the program's own log."""
    return _LOG_TAIL.split(diagnostics[:MAX_DIAGNOSTICS_LENGTH], maxsplit=1)[0]


def has_exception(line: str) -> bool:
    return _EXCEPTION.search(line) is not None


def remove_exception_wrappers(line: str) -> str:
    """Return `line` from the last exception class that has a message, or all of it if there is none."""
    starts = [match.start() for match in _EXCEPTION.finditer(line) if line[match.end() + 1 :]]
    return line[starts[-1] :] if starts else line


def find_cause_line(diagnostics: str) -> str:
    """Return the daemon's statement of the cause, or else the program's, or else ""."""
    daemon_text = get_daemon_text(diagnostics)
    if lines := _split_lines(daemon_text):
        return _find_python_exception(lines) or _find_innermost_cause(lines)
    return _search_log(_split_lines(diagnostics[len(daemon_text) : MAX_DIAGNOSTICS_LENGTH]))


def _split_lines(text: str) -> list[str]:
    """Return the lines of `text` that are not boilerplate, without timestamps and labels."""
    lines = (_LABEL.sub("", _TIMESTAMP.sub("", line[:_MAX_LINE_LENGTH]).strip()) for line in text.split("\n"))
    return [line for line in lines if not _BOILERPLATE.match(line)]


def _get_log_level(line: str) -> str | None:
    match = _LOG_LEVEL.match(line)
    return match and match[1]


def _find_python_exception(lines: list[str]) -> str | None:
    if any("Traceback (most recent call last)" in line for line in lines):
        return next(filter(_PYTHON_EXCEPTION.match, reversed(lines)), None)
    return None


def _find_innermost_cause(lines: list[str]) -> str:
    """Return the innermost cause of the trace that starts `lines`, or an outer line that has its message."""
    selected = remove_exception_wrappers(lines[0]) if _get_log_level(lines[0]) else lines[0]
    for line in lines[1:]:
        if _get_log_level(line):
            break
        if prefix := _NESTED_CAUSE.match(line):
            cause = line[prefix.end() :]
            message = remove_exception_wrappers(cause).partition(": ")[2]
            is_too_long = message and len(remove_exception_wrappers(selected)) > MAX_SUMMARY_LENGTH
            if _OUT_OF_MEMORY.match(cause) or message not in selected or is_too_long:
                selected = cause
    return selected


def _search_log(lines: list[str]) -> str:
    """Return the most specific error in a log's tail. Its first line is usually incomplete."""
    if exception := _find_python_exception(lines):
        return exception
    for line in lines:
        if match := _OUT_OF_MEMORY.search(line):
            return line[match.start() :]
    trace_indexes = []
    for index, (previous, line) in enumerate(pairwise(["", *lines])):
        is_error = _get_log_level(line) in ("ERROR", "FATAL")
        is_logged_trace = _TRACE_START.match(line) and _get_log_level(previous) in (None, "ERROR", "FATAL")
        if _UNCAUGHT.search(line) and (_TRACE_START.match(line) or has_exception(line)):
            return _find_innermost_cause(lines[index:])
        if is_logged_trace and _UNCAUGHT.search(previous):
            return _find_innermost_cause(lines[index:])
        if (
            is_logged_trace
            or (is_error and has_exception(line))
            or (line.startswith("Caused by") and not index)
        ):
            trace_indexes.append(index)
    if trace_indexes:
        return _find_innermost_cause(lines[trace_indexes[-1] :]).removeprefix("Caused by: ")
    if errors := [line for line in lines if _get_log_level(line) in ("ERROR", "FATAL")]:
        return _LOG_LEVEL.sub("", errors[0], count=1)
    return lines[-1] if lines and not _get_log_level(lines[-1]) else ""
