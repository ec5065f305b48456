"""A mock ResourceManager and NodeManagers that respond from a recording. See docs/mock-server.md."""

from yarnsniff.replay.server.exchange import Exchange
from yarnsniff.replay.server.server import Server, ServerPorts, recorded_target

__all__ = ["Exchange", "Server", "ServerPorts", "recorded_target"]
