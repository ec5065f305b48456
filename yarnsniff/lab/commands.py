"""Run external programs."""

import subprocess
from collections.abc import Iterable
from typing import Any

from yarnsniff.lab.errors import LabError

DEBIAN_PACKAGES = {
    "mvn": "maven",
    "ip": "iproute2",
    "kdb5_util": "krb5-kdc",
    "kadmin.local": "krb5-admin-server",
    "kinit": "krb5-user",
}


def run_command(command: Iterable[object], **options: Any) -> str:
    """Run `command` and return its stdout. Raise LabError if it is not installed or it fails."""
    arguments = list(map(str, command))
    program = arguments[0]
    try:
        result = subprocess.run(arguments, capture_output=True, text=True, errors="replace", **options)
    except FileNotFoundError:
        package = DEBIAN_PACKAGES.get(program, program)
        raise LabError(f"the lab needs {program}: install it (on Debian, apt install {package})") from None
    if result.returncode:
        output = result.stdout + result.stderr
        first_line = output.strip().partition("\n")[0]
        raise LabError(f"{program} exited with status {result.returncode}: {first_line}", output)
    return str(result.stdout)
