"""Missing, mismatched and expired credentials."""

from .nodes import restart_rm
from .recorder import NO_RETRY, register_incident

RM = "yarn.resourcemanager"


@register_incident(
    ("rm", "Auth failed|SIMPLE authentication is not enabled"),
    kerberos="authentication",
    nodes=0,
)
def trigger_wrong_auth(cluster):
    def send_call(properties=None, **options):
        cluster.run_scenario("Connections.sendRejectedCall", NO_RETRY | (properties or {}), **options)

    no_sasl_retry = {"ipc.client.connect.max.retries.on.sasl": 0}
    send_call({"hadoop.security.authentication": "simple"})
    send_call(no_sasl_retry, env={"KRB5CCNAME": "FILE:/nonexistent"})
    send_call(no_sasl_retry | {"hadoop.rpc.protection": "privacy"})
    send_call(no_sasl_retry | {f"{RM}.principal": "rm/_HOST@LAB.EXAMPLE"})
    send_call(no_sasl_retry | {f"{RM}.address": f"{cluster.get_hostname('rm')}:8030"})


@register_incident(
    ("rm", "not found in AMRMTokenSecretManager"),
    ("rm", "Invalid AMRMToken"),
    ("nm1", "Unauthorized request to start|This token is expired"),
    properties={
        f"{RM}.rm.container-allocation.expiry-interval-ms": 3000,
        f"{RM}.am-rm-tokens.master-key-rolling-interval-secs": 25,
        "yarn.am.liveness-monitor.expiry-interval-ms": 5000,  # a new key is active 1.5 times this later
    },
)
def trigger_token_stale(cluster):
    cluster.run_scenario("Tokens.useStaleTokens", NO_RETRY)


@register_incident(("nm1", "out of sync"))  # the NM reports the reason only to the AM
def trigger_token_previous_rm(cluster):
    cluster.run_scenario("Tokens.useTokenOfPreviousRm", callbacks={"restartRm": lambda: restart_rm(cluster)})


@register_incident(
    ("rm", "Auth failed.*expired"),
    ("rm", "Auth failed.*be found in cache"),
    kerberos="authentication",
    nodes=0,
    properties={f"{RM}.delegation.token.renew-interval": 5000},
)
def trigger_token_delegation(cluster):
    cluster.run_scenario("Tokens.useInvalidDelegationTokens", NO_RETRY)
