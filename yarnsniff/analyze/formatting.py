"""Formats counts, durations, sizes, timestamps and Hadoop's diagnostics for display."""

import re
import time
from functools import lru_cache

from yarnsniff.analyze.cause_line import MAX_SUMMARY_LENGTH, find_cause_line, remove_exception_wrappers

_PREAMBLE = re.compile(
    r"^Container \[pid=[^\]]{1,99}\] is |^Failed to download resource \{.{0,600}\} "
    r"|Invalid resource request! Cannot allocate containers as "
    r"|^(User class threw exception:|Uncaught exception:|Exception in thread \"[^\"]{0,99}\") "
)
_JAVA_PACKAGE = re.compile(r"\b(?:[a-z]\w{0,30}\.){2,12}(?=[A-Z][\w$]{0,99}(?:Exception|Error|InvalidToken))")


def format_count(count: int, noun: str) -> str:
    """Return text such as `1 call` or `1,200 calls`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_duration(seconds: float) -> str:
    """Return `seconds` in milliseconds, seconds, minutes or hours, according to its magnitude."""
    if seconds < 1:
        return f"{seconds * 1000:.{1 if seconds < 0.1 else 0}f} ms"
    if seconds < 120:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def format_size(byte_count: float) -> str:
    """Return `byte_count` in decimal units, such as `1.5 kB`."""
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if byte_count >= scale:
            return f"{byte_count / scale:,.1f} {unit}"
    return f"{byte_count:.0f} B"


def format_time(timestamp: float, time_format: str = "%H:%M:%S") -> str:
    """Return `timestamp` as local time, or a placeholder if it is out of range."""
    try:
        return time.strftime(time_format, time.localtime(timestamp))
    except OverflowError, OSError:
        return "??:??:??"


def get_simple_class_name(exception: str | None) -> str:
    """Return the Java class name `exception` without its package and outer classes."""
    return re.split(r"[.$]", exception or "")[-1]


@lru_cache(maxsize=32)
def summarize_diagnostics(text: str) -> str:
    """Return the line of `text` that states the cause, without timestamps and the packages of exceptions."""
    line = " ".join(_JAVA_PACKAGE.sub("", _PREAMBLE.sub("", find_cause_line(text))).split())
    if len(line) > MAX_SUMMARY_LENGTH:
        line = remove_exception_wrappers(line)
    return line if len(line) <= MAX_SUMMARY_LENGTH else line[: MAX_SUMMARY_LENGTH - 3] + "..."


def normalize_message(text: str) -> str:
    """Return a grouping key that is equal for messages that differ only in ids, numbers and paths."""
    return re.sub(r"\S*[\d/]\S*", "#", summarize_diagnostics(text))[:100]
