"""Exports to Parquet, annotated pcapng, Spark and Wireshark. Each submodule is imported on first access."""

from importlib import import_module
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    if name in ("parquet", "pcapng", "spark", "wireshark"):
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
