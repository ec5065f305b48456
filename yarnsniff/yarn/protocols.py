"""The names of YARN's protocols, methods and exceptions, and its default ports."""

from enum import IntEnum, StrEnum
from functools import lru_cache
from typing import Any, Literal

type Fields = dict[str, Any]  # a message as a dict, keyed by protobuf field name; never modified in place
type Status = Literal["SUCCESS", "ERROR", "FATAL", "NO_RESPONSE"]


class Role(StrEnum):
    """The part of an application's traffic that a protocol carries."""

    RM = "rm"  # ApplicationMaster to ResourceManager
    NODE = "node"  # ApplicationMaster or ResourceManager to NodeManager
    LOCALIZER = "localizer"  # localizer to NodeManager
    CLIENT = "client"  # client to ResourceManager


class Method(StrEnum):
    """The methods that yarnsniff interprets."""

    SUBMIT_APPLICATION = "submitApplication"
    KILL_APPLICATION = "forceKillApplication"
    GET_APPLICATION_REPORT = "getApplicationReport"
    GET_APPLICATIONS = "getApplications"
    GET_CLUSTER_NODES = "getClusterNodes"
    REGISTER_AM = "registerApplicationMaster"
    ALLOCATE = "allocate"
    FINISH_AM = "finishApplicationMaster"
    START_CONTAINERS = "startContainers"
    STOP_CONTAINERS = "stopContainers"
    GET_CONTAINER_STATUSES = "getContainerStatuses"
    GET_LOCALIZATION_STATUSES = "getLocalizationStatuses"
    LOCALIZER_HEARTBEAT = "heartbeat"
    REGISTER_NODE = "registerNodeManager"
    UNREGISTER_NODE = "unRegisterNodeManager"
    NODE_HEARTBEAT = "nodeHeartbeat"


class ExceptionName(StrEnum):
    """The exception classes that yarnsniff interprets, without their packages."""

    AM_NOT_REGISTERED = "ApplicationMasterNotRegisteredException"
    ATTEMPT_NOT_FOUND = "ApplicationAttemptNotFoundException"
    INVALID_AM_REQUEST = "InvalidApplicationMasterRequestException"
    INVALID_TOKEN = "InvalidToken"
    RETRIABLE = "RetriableException"
    STANDBY = "StandbyException"


class DefaultPort(IntEnum):
    """The ports of yarn-default.xml. A NodeManager's container port has no default."""

    SCHEDULER = 8030
    RESOURCE_TRACKER = 8031
    CLIENT = 8032
    ADMIN = 8033
    LOCALIZER = 8040


KILL_METHODS = (Method.KILL_APPLICATION, "finishApplication")  # the second is Avro's
# They change nothing on the NodeManager, so they can be repeated.
READ_ONLY_NODE_METHODS = (Method.GET_CONTAINER_STATUSES, Method.GET_LOCALIZATION_STATUSES)

_ROLES = {
    "ApplicationMasterProtocol": Role.RM,
    "AMRMProtocol": Role.RM,
    "ContainerManagementProtocol": Role.NODE,
    "ContainerManager": Role.NODE,
    "LocalizationProtocol": Role.LOCALIZER,
    "ApplicationClientProtocol": Role.CLIENT,
    "ClientRMProtocol": Role.CLIENT,
}


@lru_cache(maxsize=1024)
def get_role(protocol: str | None) -> Role | None:
    """Return the role of `protocol`, under the Java or protobuf name that it has in any release."""
    parts = (protocol or "").replace("$", ".").split(".")
    names = (part.removesuffix("Service").removesuffix("PB") for part in parts)
    return next((_ROLES[name] for name in names if name in _ROLES), None)
