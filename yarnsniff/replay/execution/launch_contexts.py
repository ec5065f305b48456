"""Replaces the recorded commands, environment, credentials and URLs in requests to NodeManagers."""

import posixpath
from collections import defaultdict

from yarnsniff.replay.execution.download_stub import DownloadStub, StubFile
from yarnsniff.replay.planning.allowlist import sanitize_file_name
from yarnsniff.replay.planning.exit_causes import SourceFault
from yarnsniff.replay.planning.planner import Plan
from yarnsniff.replay.planning.resources import ResourcePlan, is_malformed_resource
from yarnsniff.replay.planning.stub_containers import StubContainer
from yarnsniff.replay.session.scrubber import MALFORMED_CREDENTIALS
from yarnsniff.yarn.decoding.records import decode_resource_location
from yarnsniff.yarn.protocols import Fields
from yarnsniff.yarn.records import ResourceLocation

_REPLACED_FIELDS = ("localResources", "tokens", "service_data", "environment", "command")
_NO_RESOURCES = ResourcePlan()
_VARIABLE_FIELDS = ("key", "value")


class LaunchContextSanitizer:
    """Builds the launch contexts and resources of the plan's stub containers.

    A `recorded_id` of None means that the request names no container.
    """

    def __init__(self, plan: Plan, download_stub: DownloadStub) -> None:
        self._plan, self._download_stub = plan, download_stub
        self._resource_numbers: dict[tuple[object, ResourceLocation], int] = {}
        # The served and stubbed resources as they were declared on the target, by recorded id and location.
        self.sent_resources: dict[str | None, dict[ResourceLocation, Fields]] = defaultdict(dict)

    def get_resource_number(self, recorded_id: str | None, source: ResourceLocation) -> int:
        """Return the number of `source`. Containers that shared it in the recording share the number.

        A stubbed resource has a number for each recorded node, because each node's localizer reports on it.
        """
        resources = self._get_resource_plan(recorded_id)
        served = resources.served.get(source)
        scope = served if served and not served.is_cached else resources.node_address
        return self._resource_numbers.setdefault((scope, source), len(self._resource_numbers))

    def _get_resource_plan(self, recorded_id: str | None) -> ResourcePlan:
        stub = self._plan.stub_containers.get(recorded_id or "")
        return stub.resources if stub else _NO_RESOURCES

    def build_path(self, recorded_id: str | None, source: ResourceLocation) -> str:
        """Return the path that replaces `source`, in a directory that exists on no file system."""
        file_name = sanitize_file_name(posixpath.basename(source.path) or "root")
        return f"{self._download_stub.directory}/{self.get_resource_number(recorded_id, source)}/{file_name}"

    def sanitize_request(self, recorded_id: str | None, fields: Fields, is_synthetic: bool) -> Fields:
        """Replace the launch context and resources in `fields`, a request or one container's part of it.

        `fields` must have passed `allowlist.filter_fields`. A synthetic call never runs a recorded command.
        """
        stub = self._plan.stub_containers.get(recorded_id or "", StubContainer())
        if "local_resources" in fields:
            entries = self._sanitize_resource_entries(recorded_id, stub, fields["local_resources"])
            fields = fields | {"local_resources": entries}
        if "container_launch_context" in fields:
            context = self._sanitize_context(
                recorded_id, stub, fields["container_launch_context"], is_synthetic
            )
            fields = fields | {"container_launch_context": context}
        return fields

    def sanitize_resource(self, recorded_id: str | None, resource: Fields) -> Fields:
        """Return `resource` with a URL of the download stub, or else of a nonexistent file.

        The file name, absent or empty fields, and a relative path are preserved, because they can cause bugs.
        """
        if "resource" not in resource:
            return resource
        recorded_url, source = resource["resource"], decode_resource_location(resource)
        resources = self._get_resource_plan(recorded_id)
        is_on_stub = source in resources.stubbed or source in resources.served
        url: Fields = {}
        if "scheme" in recorded_url:
            url["scheme"] = recorded_url["scheme"] and ("webhdfs" if is_on_stub else "file")
        if is_on_stub:
            url |= {"host": self._download_stub.address.url_host, "port": self._download_stub.address.port}
        if "file" in recorded_url:
            path = recorded_url["file"] and self.build_path(recorded_id, source)
            url["file"] = path if recorded_url["file"].startswith("/") else path.lstrip("/")
        live_resource = resource | {"resource": url}
        if is_on_stub and source not in self.sent_resources[recorded_id]:
            self.sent_resources[recorded_id][source] = live_resource
            self._publish_file(recorded_id, source, resource.get("timestamp", 0))
        return live_resource

    def _publish_file(self, recorded_id: str | None, source: ResourceLocation, timestamp: int) -> None:
        """Add `source` to the download stub. It stays blocked if a recorded localizer reports on it."""
        number = self.get_resource_number(recorded_id, source)
        served = self._get_resource_plan(recorded_id).served.get(source)
        fault = served and served.fault
        self._download_stub.files[number] = StubFile(
            name=source.path,
            modification_time=timestamp + 1000 if fault is SourceFault.MODIFIED else timestamp,
            permission="700" if fault is SourceFault.NOT_PUBLIC else "755",
        )
        if served and not served.is_cached:
            self._download_stub.release_download(number)

    def _sanitize_context(
        self, recorded_id: str | None, stub: StubContainer, recorded_context: Fields, is_synthetic: bool
    ) -> Fields:
        """Return the launch context of `stub`, with the recorded command only if `real_commands` is set."""
        context = {name: value for name, value in recorded_context.items() if name not in _REPLACED_FIELDS}
        context["localResources"] = self._sanitize_resource_entries(
            recorded_id, stub, recorded_context.get("localResources", [])
        )
        if recorded_context.get("tokens") == MALFORMED_CREDENTIALS:
            context["tokens"] = MALFORMED_CREDENTIALS
        if stub.should_keep_service_data:
            context["service_data"] = recorded_context.get("service_data", [])
        environment = [
            {name: variable[name] for name in _VARIABLE_FIELDS if name in variable}
            for variable in recorded_context.get("environment", ())
        ]
        if self._plan.options.real_commands and not is_synthetic:
            return context | {"command": recorded_context.get("command"), "environment": environment}
        # Only variables that lack a key or a value are sent, with placeholder text in the remaining field.
        context["environment"] = [
            dict.fromkeys(variable, "PLACEHOLDER")
            for variable in environment
            if len(variable) < len(_VARIABLE_FIELDS)
        ]
        if recorded_context.get("command"):
            context["command"] = [stub.command]
        return context

    def _sanitize_resource_entries(
        self, recorded_id: str | None, stub: StubContainer, entries: list[Fields]
    ) -> list[Fields]:
        """Return the `entries` that `stub` declares, with replaced URLs."""
        return [
            entry | {"value": self.sanitize_resource(recorded_id, entry["value"])}
            if "value" in entry
            else entry
            for entry in entries
            if _is_declared(stub, entry)
        ]


def _is_declared(stub: StubContainer, entry: Fields) -> bool:
    location = decode_resource_location(entry.get("value", {}))
    if is_malformed_resource(entry):
        return stub.should_keep_malformed_resources or location in stub.resources.stubbed
    return location in stub.resources
