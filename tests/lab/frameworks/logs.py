"""Extract an application's timestamps and failure cause from the logs of daemons and containers."""

import re
from datetime import datetime

MAX_LINE_LENGTH = 900
TIMESTAMP = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d,\d{3}"
# Event name: (host, pattern of its log line)
APPLICATION_EVENTS = {"submitted": ("rm", "{application} State change from NEW to NEW_SAVING")}
ATTEMPT_EVENTS = {
    "am_allocated": ("rm", "{containers}000001 Container Transitioned from NEW to ALLOCATED"),
    "am_start_requested": ("nm1", "Start request for {containers}000001"),
    "am_launched": ("nm1", "{containers}000001 transitioned from SCHEDULED to RUNNING"),
    "am_registered": ("rm", "AM registration {attempt}"),
    "first_grant": ("rm", r"{containers}(?!000001)\d+ Container Transitioned from ALLOCATED to ACQUIRED"),
    "finished": ("rm", r"{attempt} State change from \w+ to FINAL_SAVING"),
}
LIFECYCLE_LINE = re.compile(
    "State change from|Container Transitioned from|AM registration|Start request for|Exit code from"
    "|transitioned from (SCHEDULED|RUNNING)|transitioned from .* to LOCALIZATION_FAILED"
)


def read_timestamps(cluster, application):
    """Return the Unix time of each logged event of `application`, with a list of its `attempts`."""
    suffix = application.removeprefix("application_")
    attempts = []
    for attempt in sorted(set(re.findall(rf"appattempt_{suffix}_\d+", cluster.log("rm")))):
        containers = f"container_{suffix}_{attempt[-2:]}_"
        timestamps = _find_events(cluster, ATTEMPT_EVENTS, attempt=attempt, containers=containers)
        attempts.append({"attempt": attempt} | timestamps)
    return _find_events(cluster, APPLICATION_EVENTS, application=application) | {"attempts": attempts}


def _find_events(cluster, events, **ids):
    return {
        name: datetime.fromisoformat(match[1]).timestamp()
        for name, (host, pattern) in events.items()
        if (match := re.search(f"^({TIMESTAMP}) .*{pattern.format(**ids)}", cluster.log(host), re.M))
    }


def select_lifecycle_lines(cluster, application):
    """Return (host, line) for each state change of `application` and its containers, in time order."""
    suffix = application.removeprefix("application_")
    lines = [
        (host, line[:MAX_LINE_LENGTH])
        for host in cluster.daemons
        for line in cluster.log(host).splitlines()
        if suffix in line and LIFECYCLE_LINE.search(line) and re.match(TIMESTAMP, line)
    ]
    return sorted(lines, key=lambda item: re.match(TIMESTAMP, item[1])[0])


def search_logs(cluster, application, pattern):
    """Return (log name, line) for the first match of `pattern` in each container's log and the client's.

    The log of the node, which all scenarios share, is searched from its first mention of `application`.
    """
    paths = sorted(cluster.directory.glob(f"log/*/{application}/*/*"))
    container_logs = [path for path in paths if not path.name.startswith("history.txt")]  # JSON, from Tez
    texts = {f"{path.parent.name}/{path.name}": path.read_text(errors="replace") for path in container_logs}
    if application:
        suffix = application.removeprefix("application_")
        texts["nm1"] = cluster.log("nm1").partition(suffix)[2]
    texts["client"] = cluster.log("client")
    return [
        (name, match[0].strip()[:MAX_LINE_LENGTH])
        for name, text in texts.items()
        if (match := re.search(f"^.*(?:{pattern}).*", text, re.M))
    ]
