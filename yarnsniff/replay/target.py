"""The addresses and security settings of the cluster to replay against.

The user always names the target. It is never read from the environment.
"""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, Self

from yarnsniff.errors import YarnsniffError
from yarnsniff.replay.hadoop_conf import HadoopConfiguration
from yarnsniff.yarn.protocols import DefaultPort

if TYPE_CHECKING:
    from yarnsniff.replay.lab_cluster import LabCluster

AUTHENTICATION_PROPERTY = "hadoop.security.authentication"
PROTECTION_PROPERTY = "hadoop.rpc.protection"
SIMPLE_FALLBACK_PROPERTY = "ipc.client.fallback-to-simple-auth-allowed"
PROTECTIONS = ("privacy", "integrity", "authentication")  # strongest first
_RM_PREFIX, _NM_PREFIX = "yarn.resourcemanager", "yarn.nodemanager"
_SECURITY_PROPERTIES = (
    AUTHENTICATION_PROPERTY,
    PROTECTION_PROPERTY,
    SIMPLE_FALLBACK_PROPERTY,
    f"{_NM_PREFIX}.principal",
    f"{_RM_PREFIX}.principal.pattern",
    f"{_NM_PREFIX}.principal.pattern",
)
_LAB_PATTERN = re.compile(r"lab:(?![0-9]+(?:,|$))(.*)", re.DOTALL)  # lab:8032 is a host and a port
_ADDRESS_PATTERN = re.compile(
    r"(?:\[([0-9A-Fa-f:.%\w]+)\]|([\w-]{1,63}(?:\.[\w-]{1,63})*\.?))(?::([0-9]{1,5}))?"
)


class Address(NamedTuple):
    """A TCP endpoint. `host` is a name or an IP address, without brackets."""

    host: str
    port: int

    @classmethod
    def parse(cls, text: str, default_port: int) -> Address:
        """Parse `HOST[:PORT]`, with brackets around an IPv6 host. Raise YarnsniffError if it is invalid."""
        match = _ADDRESS_PATTERN.fullmatch(text.strip())
        if not match or int(match[3] or 0) > 0xFFFF:
            raise YarnsniffError(f"{text!r} is not an address like rm.example.org:8032 or [fd00::1]:8032")
        return cls(match[1] or match[2], int(match[3] or default_port))

    @property
    def url_host(self) -> str:
        """The host as a URL spells it: an IPv6 address is in brackets."""
        return f"[{self.host}]" if ":" in self.host else self.host

    def __str__(self) -> str:
        return f"{self.url_host}:{self.port}"


class ResourceManagerEndpoint(NamedTuple):
    """The RPC addresses and the Kerberos principal of one ResourceManager."""

    client_address: Address
    scheduler_address: Address
    principal: str | None = None  # with _HOST substituted
    tracker_address: Address | None = None  # this and the next are known only from a configuration
    admin_address: Address | None = None


class ExpectedPrincipal(NamedTuple):
    """The Kerberos principal that the configuration requires of a server."""

    property_name: str
    name: str  # with _HOST substituted
    pattern: str  # a glob; if it is not empty, it is checked instead of `name`


@dataclass(frozen=True)
class Target:
    """One ResourceManager, or all those of an HA set. The nodes are discovered from the active one.

    A lab target has no addresses. Its cluster runs during a `with` block, or else for each replay.
    """

    resource_managers: tuple[ResourceManagerEndpoint, ...]
    localizer_port: int = DefaultPort.LOCALIZER.value
    security: Mapping[str, str] = field(default_factory=dict)  # values by Hadoop property name
    lab: LabCluster | None = None

    def __enter__(self) -> Self:
        if self.lab:
            self.lab.acquire()
        return self

    def __exit__(self, *_: object) -> None:
        if self.lab:
            self.lab.release()

    @classmethod
    def at(
        cls,
        *addresses: str,
        scheduler_port: int | None = None,
        localizer_port: int | None = None,
        properties: Mapping[str, object] | None = None,
    ) -> Target:
        """Create a target from the client `addresses` of its RMs, such as `rm1:8032` or `rm1,rm2`.

        The address `lab:RELEASE` is a temporary cluster of that Hadoop release, with Hadoop `properties`.
        """
        if lab_match := next(filter(None, map(_LAB_PATTERN.fullmatch, addresses)), None):
            if len(addresses) > 1 or scheduler_port or localizer_port:
                raise YarnsniffError(f"{lab_match[0]} cannot be combined with another address or a port")
            from yarnsniff.replay.lab_cluster import LabCluster

            return cls((), lab=LabCluster(lab_match[1], properties or {}))
        if properties:
            raise YarnsniffError(f"properties require a lab:RELEASE target, got {', '.join(addresses)}")
        client_addresses = [
            Address.parse(part, DefaultPort.CLIENT) for text in addresses for part in text.split(",")
        ]
        if not client_addresses:
            raise YarnsniffError("a target requires the address of at least one ResourceManager")
        scheduler_port = scheduler_port or DefaultPort.SCHEDULER.value
        endpoints = (
            ResourceManagerEndpoint(address, Address(address.host, scheduler_port))
            for address in client_addresses
        )
        return cls(tuple(dict.fromkeys(endpoints)), localizer_port or DefaultPort.LOCALIZER.value)

    @classmethod
    def from_conf(cls, directory: str | os.PathLike[str]) -> Target:
        """Create a target from the core-site.xml and yarn-site.xml in `directory`."""
        conf, suffixes = HadoopConfiguration(directory), [""]
        if conf.get(f"{_RM_PREFIX}.ha.enabled").lower() == "true":
            suffixes = [f".{rm_id}" for rm_id in _split_list(conf.get(f"{_RM_PREFIX}.ha.rm-ids"))]
        if not suffixes:
            raise YarnsniffError(f"{directory}: HA is enabled, but {_RM_PREFIX}.ha.rm-ids is not set")
        localizer_address = conf.get(f"{_NM_PREFIX}.localizer.address") or "0.0.0.0"
        protection = conf.get(PROTECTION_PROPERTY)
        if not set(_split_list(protection.lower())) <= set(PROTECTIONS):
            raise YarnsniffError(
                f"{directory}: {PROTECTION_PROPERTY} is {protection}, not among {', '.join(PROTECTIONS)}"
            )
        return cls(
            tuple(_read_endpoint(conf, suffix) for suffix in suffixes),
            Address.parse(localizer_address, DefaultPort.LOCALIZER).port,
            {name: value for name in _SECURITY_PROPERTIES if (value := conf.get(name))},
        )

    @property
    def protections(self) -> tuple[str, ...]:
        """The values of `hadoop.rpc.protection` that a login may negotiate, in order of preference."""
        return _split_list(self.security.get(PROTECTION_PROPERTY, "").lower()) or PROTECTIONS

    @property
    def is_kerberos_required(self) -> bool:
        """Whether the configuration selects Kerberos and forbids the fallback to SIMPLE."""
        method = self.security.get(AUTHENTICATION_PROPERTY, "").lower()
        return method == "kerberos" and self.security.get(SIMPLE_FALLBACK_PROPERTY, "").lower() != "true"

    def get_expected_principal(self, address: Address) -> ExpectedPrincipal | None:
        """Return the configured principal of the server at `address`, or None if there is none.

        Any address other than an RM's client address is treated as a NodeManager's.
        """
        rm_principals = {endpoint.client_address: endpoint.principal for endpoint in self.resource_managers}
        property_name = f"{_RM_PREFIX if address in rm_principals else _NM_PREFIX}.principal"
        name = rm_principals.get(address) or _substitute_host(self.security.get(property_name, ""), address)
        pattern = self.security.get(f"{property_name}.pattern", "")
        return ExpectedPrincipal(property_name, name, pattern) if name or pattern else None

    def __str__(self) -> str:
        if self.lab:
            return f"lab:{self.lab.hadoop_release}"
        return ", ".join(str(endpoint.client_address) for endpoint in self.resource_managers)


def is_lab_address(text: str) -> bool:
    return _LAB_PATTERN.fullmatch(text) is not None


def _read_endpoint(conf: HadoopConfiguration, suffix: str) -> ResourceManagerEndpoint:
    """Read one RM from `conf`. `suffix` is a dot and its HA id, or empty without HA."""
    host_property, address_property = f"{_RM_PREFIX}.hostname{suffix}", f"{_RM_PREFIX}.address{suffix}"
    host = conf.get(host_property)
    client_text = conf.get(address_property) or host
    if not client_text:
        raise YarnsniffError(f"{conf.directory}: neither {address_property} nor {host_property} is set")
    client_address = Address.parse(client_text, DefaultPort.CLIENT)

    def read_address(service: str, default_port: int) -> Address:
        text = conf.get(f"{_RM_PREFIX}.{service}.address{suffix}") or host or client_address.url_host
        return Address.parse(text, default_port)

    principal = conf.get(f"{_RM_PREFIX}.principal{suffix}") or conf.get(f"{_RM_PREFIX}.principal")
    return ResourceManagerEndpoint(
        client_address,
        read_address("scheduler", DefaultPort.SCHEDULER),
        _substitute_host(principal, client_address) or None,
        read_address("resource-tracker", DefaultPort.RESOURCE_TRACKER),
        read_address("admin", DefaultPort.ADMIN),
    )


def _substitute_host(principal: str, address: Address) -> str:
    return principal.replace("_HOST", address.host.lower())


def _split_list(value: str) -> tuple[str, ...]:
    """Split a property value at commas and whitespace."""
    return tuple(value.replace(",", " ").split())
