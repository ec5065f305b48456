"""The pcapng comment on the last packet of each message. Secrets are masked regardless of the options."""

from functools import lru_cache

from yarnsniff.dissect import Call, CapturedMessage
from yarnsniff.dissect.summary import describe_failure
from yarnsniff.schema.masking.known import KnownSecrets
from yarnsniff.text import escape_unprintable
from yarnsniff.wire.events import (
    ConnectionContext,
    Ping,
    Preamble,
    Response,
    ResponseContinuation,
    SaslMessage,
)


def format_packet_comment(message: CapturedMessage, call: Call | None, secrets: KnownSecrets) -> str:
    return escape_unprintable(
        _format_call_comment(message, call) if call else _format_connection_comment(message, secrets)
    )


def _format_call_comment(message: CapturedMessage, call: Call) -> str:
    message_type = "request" if message.from_client else "response"
    return f"{call.method or 'unknown'} {message_type}, {_describe_call(call)}"


@lru_cache(maxsize=1)  # the response's comment follows the request's
def _describe_call(call: Call) -> str:
    latency, protocol, user = call.latency, call.protocol, call.user
    parts = (
        f"call {call.call_id}",
        call.status if latency is None else f"{call.status} in {latency * 1000:.1f} ms",
        protocol and protocol.rpartition(".")[2],
        user and f"user {user}",
        call.application,
    )
    description, summary = ", ".join(filter(None, parts)), call.summary
    return f"{description}: {summary}" if summary else description


def _format_connection_comment(message: CapturedMessage, secrets: KnownSecrets) -> str:
    match message.event:
        case Preamble(version=version, uses_sasl=uses_sasl):
            return f"Hadoop RPC version {version}{' with SASL' * uses_sasl}"
        case SaslMessage(state=state, auths=auths):
            return " ".join([f"SASL {state}", *(auth.method for auth in auths)])
        case ConnectionContext(protocol=protocol):
            user = message.connection.user
            return ", ".join(filter(None, ["connection context", protocol, user and f"user {user}"]))
        case Response(status=status, exception=exception, error=error):
            return f"{status}: {describe_failure(exception, error and secrets.replace_in_text(error))}"
        case ResponseContinuation():
            return "more of a Writable response"
        case Ping():
            return "ping"
    return "encrypted message"
