"""Tests the content of the HTML report and the memory that it needs, without a browser."""

import copy
import re
import tracemalloc
import zlib
from base64 import b64decode

from tests.analyze.helpers import read_calls
from tests.analyze.report.helpers import run_diagnose
from tests.support import CANARY, CAPTURES
from yarnsniff.analyze.pipeline import OffloadedFunction
from yarnsniff.analyze.report.calls import CallStore


def test_report_after_decompression_has_no_secret_or_path():
    failures_page = run_diagnose(CAPTURES / "3.4.2-failures.pcap")
    decompressed = b"".join(
        zlib.decompress(b64decode(part)) for part in re.findall(rb'stream" id=".*?">(.*?)<', failures_page)
    )
    assert b'"environment"' in decompressed
    assert CANARY.encode() not in failures_page + decompressed
    assert str(CAPTURES).encode() not in failures_page + decompressed


def test_call_store_with_small_records_retains_under_2_kib_for_each():
    call, store = read_calls("3.4.2-shell.pcap", "getNewApplication")[0], CallStore(OffloadedFunction)
    store.add(call, False)
    tracemalloc.start()
    for _ in range(1000):
        store.add(copy.copy(call), False)
    retained_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert retained_bytes < 1000 * 2048
