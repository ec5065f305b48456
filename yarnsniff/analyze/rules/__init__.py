"""The rules of `diagnose`. To add one, subclass `Rule` and list it in `RULES`."""

from yarnsniff.analyze.rules.applications import ApplicationOutcomeRule, StuckInAcceptedRule
from yarnsniff.analyze.rules.connections import ConnectionRefusedRule, ProtocolMismatchRule
from yarnsniff.analyze.rules.containers import ContainerExitRule
from yarnsniff.analyze.rules.errors import RpcErrorRule
from yarnsniff.analyze.rules.localizers import StalledLocalizerRule
from yarnsniff.analyze.rules.nodes import MissingHeartbeatRule, NodeStateRule
from yarnsniff.analyze.rules.resource_requests import StarvedRequestRule, SurplusContainerRule
from yarnsniff.analyze.rules.rule import Rule
from yarnsniff.analyze.rules.servers import LargeMessageRule, MissingResponseRule, SlowServerRule

RULES: tuple[type[Rule], ...] = (
    ApplicationOutcomeRule,
    ConnectionRefusedRule,
    ContainerExitRule,
    LargeMessageRule,
    MissingHeartbeatRule,
    MissingResponseRule,
    NodeStateRule,
    ProtocolMismatchRule,
    RpcErrorRule,
    SlowServerRule,
    StalledLocalizerRule,
    StarvedRequestRule,
    StuckInAcceptedRule,
    SurplusContainerRule,
)
