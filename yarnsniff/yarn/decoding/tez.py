"""Decodes the calls of clients to a Tez ApplicationMaster."""

from collections.abc import Iterator

from yarnsniff.yarn import events
from yarnsniff.yarn.decoding.decoder import CallFields, Decoder, join_paths
from yarnsniff.yarn.decoding.records import get_text


def _decode_dag_status(call: CallFields) -> Iterator[events.Event]:
    status = call.response.get("dagStatus", {})
    if status.get("state") in ("DAG_FAILED", "DAG_ERROR"):
        diagnostics = "\n".join(map(str, status.get("diagnostics", ())))
        yield events.DagFailed(get_text(call.request, "dagId"), diagnostics)


DECODERS: dict[str, Decoder] = {
    "getDAGStatus": Decoder(_decode_dag_status, ["dagId"], join_paths("dagStatus", "state diagnostics"))
}
