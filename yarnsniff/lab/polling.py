"""Wait for a condition."""

import time
from collections.abc import Callable

from yarnsniff.lab.errors import LabError

TIMEOUT = 300  # seconds; long enough for an overloaded machine
POLL_INTERVAL = 0.1


def wait_for[T](condition: Callable[[], T | None], description: str, timeout: float = TIMEOUT) -> T:
    """Poll `condition` and return its first truthy result. Raise LabError after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise LabError(f"timed out after {timeout} s waiting for {description}")
        time.sleep(POLL_INTERVAL)
    return result
