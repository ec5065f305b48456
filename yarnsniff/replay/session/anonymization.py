"""Renames users, hosts, queues and paths consistently, so that a session can be published."""

import re
from base64 import b64decode, b64encode
from dataclasses import replace
from functools import partial
from typing import Any

from google.protobuf.descriptor import FieldDescriptor

from yarnsniff.replay.session.aliases import AliasTable
from yarnsniff.replay.session.bodies import BodyField, FieldPath, WalkAction, map_values, walk_body
from yarnsniff.replay.session.model import Session, Step, get_session_methods, get_settings_type
from yarnsniff.replay.session.principals import get_short_name
from yarnsniff.replay.session.scrubber import scrub_session
from yarnsniff.schema import MASK, BodyType
from yarnsniff.schema.secrets import HADOOP_VARIABLES
from yarnsniff.yarn.decoding.legacy import list_name_variants
from yarnsniff.yarn.protocols import Fields

# The kind of name in a string field, by `message.field` or by field alone. Any other is free text.
_KINDS_BY_FIELD = {
    **dict.fromkeys(("host", "node_http_address", "httpAddress", "collector_addr"), "host"),
    **dict.fromkeys((*list_name_variants("resource_name"), "rackName"), "location"),
    **dict.fromkeys(("blacklist_additions", "blacklist_removals"), "location"),
    **dict.fromkeys(("file", "StringLocalResourceMapProto.key", "resource_key", "pattern"), "path"),
    **dict.fromkeys(("node_label_expression", "node_labels", "attributeValue", "targetValues"), "label"),
    **dict.fromkeys(("allocation_tags", "allocationTags", "targetKey", "attributeName"), "label"),
    **dict.fromkeys(
        ("applicationTags", "nodeLabels", "deprecatedNodeLabels", "NodeLabelProto.name"), "label"
    ),
    **dict.fromkeys(("acl", "user", "users"), "user"),
    **dict.fromkeys(("queue", "queues", "queueName", "target_queue"), "queue"),
    **dict.fromkeys(("application_name", "GetApplicationsRequestProto.name"), "application"),
}
# Values, and prefixes of attribute and tag names, that YARN itself defines.
_YARN_VALUE = re.compile(r"\*|memory-mb|vcores|yarn\.io/(gpu|fpga)|mapreduce_shuffle|node|rack")
_YARN_PREFIX = re.compile(
    r"(?:(?:[rn]m\.yarn\.io|yarn_node_partition|yarn_application_label|(?:not-)?self|all|app-id|app-tag)"
    r"(?:/|$))?"
)


def anonymize(session: Session) -> Session:
    """Return `session` without secrets, and with an alias for every name."""
    session, renamer = scrub_session(session), StepRenamer(session.era)
    aliases = renamer.aliases
    user = session.user and aliases.rename_identifier("user", get_short_name(session.user))
    queue = session.queue and aliases.rename_identifiers("queue", session.queue)
    if session.name:
        aliases.add_application_name(session.name)
    # Free text can name a host or a user before the field that shows what it is, so there are two passes.
    for _ in range(2):
        steps = tuple(map(renamer.rename_step, session.steps))
        settings = renamer.rename_body(get_settings_type(session.era), session.settings)
        note, recorded = (text and aliases.rename_text(text) for text in (session.note, session.recorded))
    return replace(
        session,
        steps=steps,
        user=user,
        queue=queue,
        name=None,
        note=note,
        recorded=recorded,
        settings=settings,
    )


def _zero_unknown_bytes(value: Any) -> Any:
    """Return the `value` of an unknown field with its bytes zeroed, since they may contain a name."""
    if not isinstance(value, str) or value == MASK:
        return value
    return b64encode(bytes(len(b64decode(value + "==")))).decode()


class StepRenamer:
    """Renames the names in the steps of one session, using one alias table."""

    def __init__(self, era: str) -> None:
        self._operations = get_session_methods(era)
        self.aliases = AliasTable()

    def rename_step(self, step: Step) -> Step:
        """Return `step` with aliases in its bodies, error, server and note."""
        operation, answer, rename_text = self._operations[step.method], step.answer, self.aliases.rename_text
        if answer:
            answer = replace(
                answer,
                response=self.rename_body(operation.response_type, answer.response),
                exception=answer.exception and rename_text(answer.exception),
                error=answer.error and rename_text(answer.error),
            )
        return replace(
            step,
            request=self.rename_body(operation.request_type, step.request),
            answer=answer,
            server=step.server and self.rename_value("host", step.server),
            note=step.note and rename_text(step.note),
        )

    def rename_body(self, body_type: BodyType, fields: Fields) -> Fields:
        renamed: Fields = walk_body(body_type.descriptor, fields, self._rename_field)
        return renamed

    def _rename_field(self, field: BodyField, value: Any, _path: FieldPath) -> Any:
        if field.name == "command" and isinstance(value, list) and value:
            return [MASK]
        if field.descriptor is None:
            return map_values(_zero_unknown_bytes, value) if field.name.isdigit() else value
        if field.name == "environment":
            return map_values(self._rename_variable, value)
        if field.descriptor.type != FieldDescriptor.TYPE_STRING or field.name == "units":
            return value if field.has_standard_resource(value) else WalkAction.DESCEND
        kind = _KINDS_BY_FIELD.get(f"{field.parent_name}.{field.name}", _KINDS_BY_FIELD.get(field.name))
        return map_values(partial(self.rename_value, kind), value)

    def _rename_variable(self, variable: Fields) -> Fields:
        """Mask the value of an environment `variable`, and rename its key unless Hadoop defines it."""
        key = variable.get("key", "")
        renamed = {"key": key if key in HADOOP_VARIABLES else self.aliases.rename_parts(key), "value": MASK}
        return {name: renamed[name] for name in renamed if name in variable}

    def rename_value(self, kind: str | None, value: str) -> str:
        """Rename a string `value` that holds a name of `kind`, or free text if `kind` is None."""
        aliases = self.aliases
        match kind:
            case "location" if value.startswith("/"):
                return aliases.rename_identifiers("rack", value)
            case "host" | "location":
                return "/".join(map(aliases.rename_address, value.split("/")))
            case "path":
                return aliases.rename_path(value)
            case "application":
                aliases.add_application_name(value)
                return aliases.rename_parts(value)
            case "user" | "queue":
                return aliases.rename_identifiers(kind, value)
            case "label":
                prefix = _YARN_PREFIX.match(value)
                assert prefix
                return prefix[0] + aliases.rename_identifiers(kind, value[prefix.end() :])
        return value if _YARN_VALUE.fullmatch(value) else aliases.rename_text(value)
