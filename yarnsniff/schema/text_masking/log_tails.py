"""Masks a program's output inside diagnostics, except for the lines that state an error."""

import re

from yarnsniff.schema.text_masking.commands import MASK

_TAIL_HEADING = r"(Last ([0-9]{1,9}) bytes of \S{1,255} :\n)"
# A container's stdout or stderr follows each of these. YARN marks no end, so its own lines are listed below.
_OUTPUT_HEADING = (
    r"Last [0-9]{1,9} bytes of \S{1,255} ?:|Shell (?:error )?output:|Exception message:"
    r"|ExitCodeException(?: exitCode=-?[0-9]{1,9})?:|(?<![^\n])Std(?:err|out):"
)
_MAX_PREFIX_LENGTH = 1000
_LOG_PREFIX = r"[\[\d/:,.T\] -]{8,32}"
_ERROR_LINES = (
    # Exceptions and their frames, in Java, Scala and Python.
    r".*?(?<![\w.])(?:[a-z]\w*\.)+[A-Z][\w$]*(?:Exception|Error|Throwable)\b",
    r"(?:[\w.$]*(?:Exception|Error|Exit|Interrupt)|(?:[a-z_]\w*\.)+[A-Z][\w$]*)(?::|$)",
    r"Exception in thread |Caused by: |Suppressed: |Traceback \(most recent call last\)",
    r"at [\w.$/<>@-]+\([^()]*\)(?: ~?\[[^\]]*\])?$|\.\.\. [0-9]+ (?:more|common frames omitted)$",
    r'File "[^"]*", line [0-9]+(?:, in \S+)?$',
    r"During handling of the above exception|The above exception was the direct cause",
    # Errors of a shell, the JVM and other programs.
    r"(?:\S*sh|\S+\.sh): |\S+: line [0-9]+: ",
    r"(?:\S+: )?(?i:error|fatal|panic)\b|\S+: (?:cannot|can't|unable to|failed to|unrecognized|invalid) ",
    rf"(?:{_LOG_PREFIX})?(?:\[[^\]]{{1,64}}\] )?\[?(?:ERROR|FATAL|SEVERE|CRITICAL)\b",
    r"Unrecognized (?:VM )?option|Invalid (?:maximum|initial) heap|Could not (?:create|reserve|find) ",
    r"# +(?:There is insufficient memory|A fatal error|Native memory allocation|SIG[A-Z]+ )",
    r"(?:Killed|Terminated|Aborted|Segmentation fault|Bus error)(?: \(core dumped\))?$|terminate called ",
    r".*?(?:not found|No such file or directory|Permission denied|No space left on device|Is a directory"
    r"|Disk quota exceeded|Read-only file system|Cannot allocate memory|Too many open files|File exists"
    r"|Argument list too long|Operation not permitted|Connection refused|Exec format error)\W*$",
    # container-executor and Docker.
    r"main : |Launch container failed|Requested user \S+ is |Running as root is not allowed|docker: ",
    r"(?:Can't|Cannot|Couldn't|Could not|Unable to|Failed to|Invalid) [a-z]",
    # YARN's own lines.
    r"(?:\[[^\]]{8,32}\] ?)?(?:Container (?:id:|exited|killed|preempted|released|expired|\[pid=)|Exit code"
    r"|Exception from container-launch|Killed by external signal|Diagnostic message from attempt"
    r"|Stack trace:|Dump of the process-tree|\|- |Sent signal |Application (?:\S+ )?(?:failed|killed))",
    r"For more detailed output|\.? ?Failing (?:the application|this attempt)|Error files?: ",
    r"Analysis: |Please check whether your ",
)
_ERROR_LINE = "|".join(_ERROR_LINES)


def mask_truncated_lines(text: str) -> str:
    """Masks the first line of a tail that fills its size, which may start after a secret's marker."""
    pieces = re.split(_TAIL_HEADING, text)
    offset_from_end, heading_offsets = 0, dict[str, int]()  # in bytes
    for index in range(len(pieces) - 3, 0, -3):
        heading, size, tail = pieces[index : index + 3]
        # An AM's log may quote the tails of its containers, so only a repeat of its own heading ends it.
        end = offset_from_end if "prelaunch" in heading else heading_offsets.get(heading, 0)
        offset_from_end += len(tail.encode(errors="replace"))
        is_truncated = offset_from_end - end >= int(size)
        pieces[index + 1 : index + 3] = "", re.sub(r"\A[^\n]+", MASK, tail) if is_truncated else tail
        offset_from_end += len(heading)
        heading_offsets[heading] = offset_from_end
    return "".join(pieces)


def mask_output(text: str) -> str:
    """Applies `mask_log_lines` to all that follows the first heading of a program's output."""
    heading = re.search(_OUTPUT_HEADING, text)
    return text[: heading.start()] + mask_log_lines(text[heading.start() :]) if heading else text


def mask_log_lines(log: str) -> str:
    """Replaces each run of lines that state no error with one `<masked>`."""
    lines: list[str] = []
    for line in log.split("\n"):
        masked_line = _mask_line(line)
        if masked_line != MASK or lines[-1:] != [MASK]:
            lines.append(masked_line)
    return "\n".join(lines)


def _mask_line(line: str) -> str:
    """The output's first line follows its heading on the same line, and is judged on its own."""
    heading = re.search(_OUTPUT_HEADING, line)
    if heading is None:
        return line if _is_error_line(line) else MASK
    if not (_is_error_line(line[: heading.start()]) or _is_error_line(line[: heading.end()])):
        return MASK
    return line if _is_error_line(line[heading.end() :]) else f"{line[: heading.end()]} {MASK}"


def _is_error_line(line: str) -> bool:
    content = line.strip()[:_MAX_PREFIX_LENGTH]
    return not content or bool(re.match(_ERROR_LINE, content))
