"""Reassembles TCP segments into streams and decodes them into calls.

The scapy layer is imported on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from yarnsniff.dissect.call import Call
from yarnsniff.dissect.connection import Connection
from yarnsniff.dissect.counters import DissectionCounters
from yarnsniff.dissect.dissector import CallOrNotice, Dissector
from yarnsniff.dissect.filters import CallFilter
from yarnsniff.dissect.reader import CallReader, read
from yarnsniff.dissect.records import CapturedMessage, Notice, NoticeKind

if TYPE_CHECKING:
    from yarnsniff.dissect.scapy_layer import HadoopRPC, HadoopRPCControl, HadoopRPCPreamble
    from yarnsniff.dissect.scapy_session import HadoopRPCSession

__all__ = [
    "Call",
    "CallFilter",
    "CallOrNotice",
    "CallReader",
    "CapturedMessage",
    "Connection",
    "DissectionCounters",
    "Dissector",
    "HadoopRPC",
    "HadoopRPCControl",
    "HadoopRPCPreamble",
    "HadoopRPCSession",
    "Notice",
    "NoticeKind",
    "read",
]


def __getattr__(name: str) -> Any:
    if name in __all__:
        module_name = "scapy_session" if name == "HadoopRPCSession" else "scapy_layer"
        return getattr(import_module(f"{__name__}.{module_name}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
