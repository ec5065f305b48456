"""The addresses of the NodeManagers that a session names."""

from yarnsniff.replay.session.bodies import find_messages
from yarnsniff.replay.session.model import Session, get_session_methods
from yarnsniff.replay.target import Address
from yarnsniff.yarn.protocols import Fields


def get_node_address(node_id: Fields) -> Address:
    """Return the address in the NodeIdProto `node_id`, without the brackets of an IPv6 host."""
    return Address(node_id.get("host", "").strip("[]"), node_id.get("port", 0))


def list_recorded_nodes(session: Session) -> list[Address]:
    """Return the distinct node addresses in the responses of `session`, in order of first appearance."""
    operations = get_session_methods(session.era)
    addresses = (
        get_node_address(node_id)
        for step in session.steps
        for node_id in find_messages(
            operations[step.method].response_type.descriptor, step.response, "NodeIdProto"
        )
    )
    return list(dict.fromkeys(addresses))
