"""The tree of a call has the values of its JSON record, which other tests compare with Hadoop's classes."""

import pytest

import yarnsniff
from tests.support import CAPTURES
from yarnsniff.cli.formatters.call_tree import CallTreeFormatter
from yarnsniff.cli.formatters.json_tree import TreeLevel

KEYS = ("protocol", "call_id", "user", "request", "response", "exception", "error", "problem")


@pytest.mark.parametrize("show_secrets", [False, True])
@pytest.mark.parametrize(
    "name",
    [
        "3.4.2-failures.pcap",
        "3.4.2-lossy.pcap.xz",
        "legacy/0.23.1-v5.pcap",
        "legacy/mr279-avro-v4.pcap",
        "regressions/secret-echoed.pcap",
    ],
)
def test_call_tree_matches_tree_of_json_record(name, show_secrets):
    formatter, calls = (
        CallTreeFormatter(True),
        list(yarnsniff.read(CAPTURES / name, show_secrets=show_secrets)),
    )
    assert calls
    for call in calls:
        record = call.to_dict()
        fields = {key: record[key] for key in KEYS if record[key] is not None}
        assert formatter.format_call(call) == TreeLevel("  ", True).format_fields(fields)


def test_json_tree_numbers_items_and_formats_ids():
    fields = {"app": {"id": 7, "cluster_timestamp": 12}, "asks": [{"note": "a\nb\x1b"}, {}]}
    assert TreeLevel("", False).format_fields(fields).decode().splitlines() == [
        "├─ app: application_12_0007",
        "├─ asks[0]",
        "│  └─ note: a",
        "│       b\\x1b",
        "└─ asks[1]: {}",
    ]
