"""What many tests share: the bundled captures, their truth, and the command."""

import gzip
import json
import struct
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
CAPTURES = ROOT / "captures"
COMMAND = [sys.executable, "-m", "yarnsniff"]
CANARY = "canary-7f3a"


def run(*arguments, **options):
    """The command, as a user runs it."""
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, encoding="utf-8", **options)


def json_lines(text):
    return [json.loads(line) for line in text.split("\n") if line]


def truth(capture):
    """The calls in a capture, according to Hadoop's own classes."""
    path = Path(capture)
    name = path.name.partition(".pcap")[0]
    return json_lines(gzip.decompress(path.with_name(f"{name}.truth.jsonl.gz").read_bytes()).decode())


def float32(value):
    """Floats on the wire have 32 bits, and Java and Python spell them differently."""
    if isinstance(value, float):
        return struct.unpack("f", struct.pack("f", value))[0]
    if isinstance(value, dict):
        return {key: float32(item) for key, item in value.items()}
    if isinstance(value, list):
        return [float32(item) for item in value]
    return value


def comparable(calls):
    """Records from `read --json --show-secrets` or a truth file, by call, with the keys that both have."""
    keys = ("protocol", "method", "status", "exception", "request", "response")
    named = [call for call in calls if call["method"] is not None]
    found = {
        (call["client"], call["server"], call["call_id"]): {key: float32(call[key]) for key in keys}
        for call in named
    }
    assert len(found) == len(named), "a call is listed twice"
    return found
