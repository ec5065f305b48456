"""Read, explain and replay Hadoop YARN RPC from packet captures."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from yarnsniff.errors import YarnsniffError

if TYPE_CHECKING:
    from yarnsniff.dissect import Call, Notice, read

__all__ = ["Call", "Notice", "YarnsniffError", "read"]
_PACKAGES = ("analyze", "capture", "dissect", "export", "lab", "live", "replay", "schema", "wire", "yarn")


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that the command starts quickly.
    if name in __all__:
        return getattr(import_module("yarnsniff.dissect"), name)
    if name in _PACKAGES:
        return import_module(f"yarnsniff.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
