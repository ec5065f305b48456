"""Parsing of `since` and `until`, in the formats of Hadoop's logs and web pages."""

import math
import re
import time as system_time
from collections.abc import Callable
from contextlib import suppress
from datetime import date, datetime, time, timedelta, timezone, tzinfo

from yarnsniff.errors import YarnsniffError

TimeValue = str | float | datetime | date | time
_Limit = float | time  # epoch seconds, or a time of day

_SECONDS_PER_DAY = 86_400
_MAX_OVERNIGHT_SECONDS = _SECONDS_PER_DAY // 2
_MAX_EPOCH_SECONDS = 1e11  # a larger number is in milliseconds, microseconds or nanoseconds
_FIRST_YARN_YEAR = 2011

_EPOCH = re.compile(r"(?:\d{9,10}|\d{13}|\d{16}|\d{19})(?:\.\d*)?")
_LOG_SUFFIX = re.compile(r"(?:\]|\s+(?:\[|(?:TRACE|DEBUG|INFO|WARN|WARNING|ERROR|FATAL)\b)).*", re.DOTALL)
_WEEKDAY = re.compile(r"^(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)[a-z]*,?\s+")
_CLOCK = re.compile(
    r"(?:^|[\sT]|(?<=\d{4}):)(?P<hour>\d\d?):(?P<rest>\d\d(?::\d\d(?:[.,]\d+)?)?)(?:\s*(?P<half>[AP]M)\b)?"
    r"\s*(?P<zone>[A-Z]+)?(?P<offset>[+-]\d\d(?::?\d\d)?)?(?=\s|$)",
    re.IGNORECASE,
)
# Tried in order, after each run of separators in the date has become one space.
_DATE_FORMATS = ("%Y %m %d", "%b %d %Y", "%d %b %Y", "%B %d %Y", "%d %B %Y")
# The abbreviations that have one meaning. CST, IST and BST have several.
_ZONE_HOURS = {
    "Z": 0,
    "UTC": 0,
    "GMT": 0,
    "CET": 1,
    "CEST": 2,
    "EET": 2,
    "EEST": 3,
    "SGT": 8,
    "JST": 9,
    "KST": 9,
    "EST": -5,
    "EDT": -4,
    "MST": -7,
    "MDT": -6,
    "PST": -8,
    "PDT": -7,
}


class _AmbiguousTimeError(Exception):
    """The text has several readings. The message gives the cause and the remedy."""


def make_time_test(since: TimeValue | None, until: TimeValue | None) -> Callable[[float], bool]:
    """Return a predicate that is true for the epoch seconds from `since` to `until`, both inclusive."""
    start = -math.inf if since is None else _parse_limit(since, is_end=False)
    end = math.inf if until is None else _parse_limit(until, is_end=True)
    if isinstance(start, time) and isinstance(end, time):
        return _make_daily_test(start, end)
    if isinstance(start, time) and not isinstance(end, time):
        if until is None:
            return _make_daily_test(start, time.max.replace(tzinfo=start.tzinfo))
        start = _find_nearest_occurrence(start, end, direction=-1)
    elif isinstance(end, time) and not isinstance(start, time):
        if since is None:
            midnight = time.min.replace(tzinfo=end.tzinfo)
            if end == midnight:
                raise YarnsniffError(f"until {until!r} is the start of the day; its end is 24:00")
            return _make_daily_test(midnight, end)
        end = _find_nearest_occurrence(end, start, direction=1)
    assert not isinstance(start, time) and not isinstance(end, time)
    first, last = start, end
    if first > last:
        raise YarnsniffError(f"no time is both since {since} and until {until}")
    return lambda timestamp: first <= timestamp <= last


def _make_daily_test(start: time, end: time) -> Callable[[float], bool]:
    """Return a predicate for the range on every day. It crosses midnight if `end` is before `start`."""
    zone = start.tzinfo or end.tzinfo  # a zone on one limit applies to both
    if start.tzinfo and end.tzinfo:
        end = datetime.combine(date.today(), end).astimezone(zone).timetz()
    first, last = start.replace(tzinfo=None), end.replace(tzinfo=None)
    if first <= last:
        return lambda timestamp: first <= datetime.fromtimestamp(timestamp, zone).time() <= last
    span = datetime.combine(date.min, last) - datetime.combine(date.min, first)
    if span.seconds > _MAX_OVERNIGHT_SECONDS:
        raise YarnsniffError(
            f"since {first} and until {last} are ambiguous: either they are swapped, or the range "
            "crosses midnight and exceeds 12 hours; give the dates"
        )
    return lambda timestamp: not last < datetime.fromtimestamp(timestamp, zone).time() < first


def _find_nearest_occurrence(clock: time, timestamp: float, direction: int) -> float:
    """Return the next occurrence of `clock` after `timestamp`, or the previous if `direction` is -1."""
    moment = datetime.combine(datetime.fromtimestamp(timestamp, clock.tzinfo), clock)
    if (moment.timestamp() - timestamp) * direction < 0:
        moment += timedelta(days=direction)
    return moment.timestamp()


def _parse_limit(value: TimeValue, is_end: bool) -> _Limit:
    """Parse `value`. A date is the end of that day if `is_end`, and otherwise its start."""
    try:
        parsed = _parse_text(value, is_end) if isinstance(value, str) else value
        if isinstance(parsed, time):
            return parsed
        if isinstance(parsed, datetime):
            return parsed.timestamp()
        if isinstance(parsed, date):
            return datetime.combine(parsed, time.max if is_end else time.min).timestamp()
        return _convert_to_seconds(parsed)
    except _AmbiguousTimeError as error:
        raise YarnsniffError(f"{value!r} is ambiguous: {error}") from None
    except ValueError, OverflowError:
        raise YarnsniffError(
            f"{value!r} is not a time like 2024-05-01T14:30:00, 24/05/01 14:30:00, 14:30, "
            "or epoch seconds or milliseconds"
        ) from None


def _convert_to_seconds(epoch: float) -> float:
    divisors = (divisor for divisor in (1, 10**3, 10**6) if epoch < _MAX_EPOCH_SECONDS * divisor)
    return epoch / next(divisors, 10**9)


def _parse_text(text: str, is_end: bool) -> float | date | time:
    text = _WEEKDAY.sub("", _LOG_SUFFIX.sub("", text.strip().removeprefix("["))).removesuffix(":")
    if _EPOCH.fullmatch(text):
        return float(text)
    match = _CLOCK.search(text)
    if match is None:
        with suppress(ValueError):
            return _parse_date(text)
        # ISO 8601's basic format, with or without its T.
        return datetime.fromisoformat(re.sub(r"^(\d{8})(?=\d{4})", r"\1T", text))
    hour = int(match["hour"])
    if match["half"]:
        hour = datetime.strptime(f"{hour}{match['half']}", "%I%p").hour
    zone = _parse_zone(match["zone"], match["offset"])
    clock = time.fromisoformat(f"{hour:02}:{match['rest']}").replace(tzinfo=zone)
    date_text = f"{text[: match.start()]} {text[match.end() :]}".strip()
    if not date_text:
        return time.max.replace(tzinfo=zone) if hour == 24 and is_end else clock
    moment = datetime.combine(_parse_date(date_text), clock) + timedelta(days=hour // 24)
    if moment.timestamp() != moment.replace(fold=1).timestamp():
        raise _AmbiguousTimeError("daylight saving time repeats or skips it; add an offset such as +01:00")
    return moment


def _parse_zone(name: str | None, offset: str | None) -> tzinfo | None:
    """Return the zone of an abbreviation or a UTC offset, or None for local time."""
    if offset:
        return time.fromisoformat(f"00:00{offset}").tzinfo
    if name is None:
        return None
    if (hours := _ZONE_HOURS.get(name.upper())) is not None:
        return timezone(timedelta(hours=hours))
    if name.upper() in system_time.tzname:
        return None
    raise _AmbiguousTimeError(f"{name} does not identify one time zone; give an offset such as +08:00")


def _parse_date(text: str) -> date:
    with suppress(ValueError):
        return date.fromisoformat(text)
    fields = re.sub(r"[-/.,\s]+", " ", text)
    for date_format in _DATE_FORMATS:
        with suppress(ValueError):
            return datetime.strptime(fields, date_format).date()
    if re.fullmatch(r"\d\d/\d\d/\d\d", text):  # log4j's yy/MM/dd, in Spark and in Hadoop's console
        day = datetime.strptime(text, "%y/%m/%d").date()
        if day.year < _FIRST_YARN_YEAR:
            raise _AmbiguousTimeError(f"as yy/MM/dd it is in {day.year}; write the date as 2024-05-01")
        return day
    if re.fullmatch(r"\d\d? \d\d? \d{4}", fields):
        return _parse_year_last_date(*map(int, fields.split()))
    if re.fullmatch(r"(?:[A-Z][a-z]{2}|\d\d?) \d\d?", fields):
        raise _AmbiguousTimeError("it has no year; write the date as 2024-05-01")
    raise ValueError(text)


def _parse_year_last_date(first: int, second: int, year: int) -> date:
    month, day = sorted((first, second))
    if month < day <= 12:
        raise _AmbiguousTimeError(
            "the day and the month can be in either order; write the date as 2024-05-01"
        )
    return date(year, month, day)
