"""Encodes a recorded response, replacing its addresses, tokens and keys with this server's."""

import os
import time
from base64 import b64encode
from collections.abc import Callable
from dataclasses import dataclass

from yarnsniff.replay.server.recording_index import RecordingIndex
from yarnsniff.replay.server.secret_manager import (
    AM_RM_TOKEN_KIND,
    CONTAINER_TOKEN_KIND,
    NM_TOKEN_KIND,
    SecretManager,
)
from yarnsniff.replay.session.bodies import IDS_AS_FIELDS, TOKEN_TYPE, encode_body
from yarnsniff.replay.session.nodes import get_node_address
from yarnsniff.replay.target import Address
from yarnsniff.schema import BodyType
from yarnsniff.yarn import ids
from yarnsniff.yarn.protocols import Fields

_MASTER_KEY_FIELD = "client_to_am_token_master_key"
_ADDRESS_ATTRIBUTES = ("IPS", "HOST")  # of a container's status
_CONTAINER_TOKEN_LIFETIME = 600  # seconds
_CONTAINER_DEFAULTS = {"priority": {"priority": 0}, "resource": {"memory": 0, "virtual_cores": 1}}


@dataclass(frozen=True)
class ResponseEncoder:
    recording: RecordingIndex
    secret_manager: SecretManager
    attempt_id: str
    scheduler: Address
    map_node: Callable[[Address], Address]  # returns the listening address of a recorded node

    def create_am_token(self, _: object = None) -> Fields:
        return self.secret_manager.create_token(
            AM_RM_TOKEN_KIND, {"appAttemptId": self.attempt_id, "keyId": 1}, self.scheduler
        )

    def encode(self, body_type: BodyType, response: Fields) -> bytes:
        if _MASTER_KEY_FIELD in response:
            response = response | {_MASTER_KEY_FIELD: b64encode(os.urandom(8)).decode()}
        converters = {
            **IDS_AS_FIELDS,
            TOKEN_TYPE: self.create_am_token,
            "ContainerProto": self._convert_container,
            "NMTokenProto": self._convert_nm_token,
            "NodeIdProto": lambda node_id: self.map_node(get_node_address(node_id))._asdict(),
            "NodeReportProto": self._convert_node_report,
            "StringBytesMapProto": self._convert_service_metadata,
            "StringStringMapProto": self._convert_attribute,
        }
        return encode_body(body_type, response, converters)

    def _get_live_node(self, message: Fields) -> Address:
        return self.map_node(self.recording.get_node(message))

    def _convert_container(self, container: Fields) -> Fields:
        node, container = self._get_live_node(container), _CONTAINER_DEFAULTS | container
        container_id = container.get("id")
        claims = {
            "containerId": container_id,
            "nmHostAddr": str(node),
            "appSubmitter": self.recording.plan.session.user or "",
            "expiryTimeStamp": round((time.time() + _CONTAINER_TOKEN_LIFETIME) * 1000),
            **{name: container.get(name) for name in ("resource", "priority", "version")},
        }
        return container | {
            "id": ids.parse_container_id(container_id) if isinstance(container_id, str) else container_id,
            "nodeId": node._asdict(),
            "node_http_address": str(node),
            "container_token": self.secret_manager.create_token(CONTAINER_TOKEN_KIND, claims, node),
        }

    def _convert_nm_token(self, entry: Fields) -> Fields:
        node = self._get_live_node(entry)
        user = self.recording.plan.session.user or ""
        claims = {"appAttemptId": self.attempt_id, "nodeId": node._asdict(), "appSubmitter": user, "keyId": 1}
        return {
            "nodeId": node._asdict(),
            "token": self.secret_manager.create_token(NM_TOKEN_KIND, claims, node),
        }

    def _convert_node_report(self, report: Fields) -> Fields:
        node = self._get_live_node(report)
        return report | {"nodeId": node._asdict(), "httpAddress": str(node)}

    def _convert_attribute(self, entry: Fields) -> Fields:
        return entry | {"value": self.scheduler.host} if entry.get("key") in _ADDRESS_ATTRIBUTES else entry

    def _convert_service_metadata(self, entry: Fields) -> Fields:
        """Replace the masked value with a port, which an AM requires for the shuffle service."""
        return entry | {"value": b64encode(self._get_live_node({}).port.to_bytes(4, "big")).decode()}
