"""Removes the secrets from a loaded cluster session, and renames its users, hosts, queues and labels."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from yarnsniff.replay.cluster.allowlist import filter_request
from yarnsniff.replay.cluster.model import (
    Application,
    ClientCall,
    ClusterSession,
    Node,
    get_cluster_methods,
)
from yarnsniff.replay.cluster.response_rules import select_fields
from yarnsniff.replay.session.anonymization import StepRenamer
from yarnsniff.replay.session.model import Session, get_settings_type
from yarnsniff.replay.session.principals import get_short_name
from yarnsniff.replay.session.scrubber import scrub_session
from yarnsniff.replay.spool import SpooledList
from yarnsniff.schema.secrets import mask_text
from yarnsniff.yarn.decoding.legacy import CURRENT_ERA

type _ListFactory = Callable[[Iterable[Any]], Sequence[Any]]


def sanitize_cluster(session: ClusterSession) -> ClusterSession:
    """Return `session` without the secrets and launch contexts that an edit of its file may have added."""
    return _Rewriter(mask_text, SpooledList).rewrite_cluster(session)


def anonymize_cluster(session: ClusterSession) -> ClusterSession:
    """Return `session`, which must have no secrets, with the same alias for a name wherever it occurs."""
    renamer = StepRenamer(CURRENT_ERA)
    # Free text can have a name before the field that shows what it is, so a first pass collects the names.
    _Anonymizer(renamer, _discard_items).rewrite_cluster(session)
    return _Anonymizer(renamer, SpooledList).rewrite_cluster(session)


def _discard_items(items: Iterable[Any]) -> Sequence[Any]:
    return deque(items, maxlen=0)


class _Rewriter:
    """Applies `rewrite_text` to all free text. A subclass also rewrites the names."""

    def __init__(self, rewrite_text: Callable[[str], str], store: _ListFactory) -> None:
        self._rewrite_text, self._store = rewrite_text, store

    def _rewrite_optional(self, text: str | None) -> str | None:
        return text and self._rewrite_text(text)

    def _rewrite_name(self, kind: str, name: str) -> str:
        return name

    def _rewrite_attempt(self, session: Session) -> Session:
        scrubbed = scrub_session(session)
        return replace(scrubbed, steps=self._store(scrubbed.steps))

    def rewrite_cluster(self, session: ClusterSession) -> ClusterSession:
        return replace(
            session,
            queues=tuple(
                replace(each, path=self._rewrite_name("queue", each.path)) for each in session.queues
            ),
            nodes=tuple(map(self._rewrite_node, session.nodes)),
            applications=tuple(map(self._rewrite_application, session.applications)),
            calls=self._store(map(self._rewrite_call, session.calls)),
            assumptions=tuple(map(self._rewrite_text, session.assumptions)),
            recorded=self._rewrite_optional(session.recorded),
        )

    def _rewrite_node(self, node: Node) -> Node:
        return replace(
            node,
            id=self._rewrite_name("host", node.id),
            version=self._rewrite_optional(node.version),
            rack=node.rack and self._rewrite_name("location", node.rack),
            labels=tuple(self._rewrite_name("label", label) for label in node.labels),
            changes=tuple(
                replace(each, health_report=self._rewrite_optional(each.health_report))
                for each in node.changes
            ),
        )

    def _rewrite_application(self, application: Application) -> Application:
        containers = self._store(
            replace(
                run,
                node=run.node and self._rewrite_name("host", run.node),
                diagnostics=self._rewrite_optional(run.diagnostics),
            )
            for run in application.containers
        )
        return replace(
            application,
            submission=self._rewrite_call(application.submission),
            attempts=tuple(map(self._rewrite_attempt, application.attempts)),
            containers=containers,
        )

    def _rewrite_call(self, call: ClientCall) -> ClientCall:
        step, answer = call.step, call.step.answer
        if answer:
            exception, error = map(self._rewrite_optional, (answer.exception, answer.error))
            response = select_fields(answer.response, self._rewrite_text)
            answer = replace(answer, response=response, exception=exception, error=error)
        request, note = filter_request(step.method, step.request), self._rewrite_optional(step.note)
        return replace(call, step=replace(step, request=request, answer=answer, note=note))


class _Anonymizer(_Rewriter):
    def __init__(self, renamer: StepRenamer, store: _ListFactory) -> None:
        super().__init__(renamer.aliases.rename_text, store)
        self._renamer = renamer

    def _rewrite_name(self, kind: str, name: str) -> str:
        return self._renamer.rename_value(kind, name)

    def _rename_user(self, user: str | None) -> str | None:
        return user and self._rewrite_name("user", get_short_name(user))

    def _rewrite_attempt(self, session: Session) -> Session:
        return replace(
            session,
            steps=self._store(map(self._renamer.rename_step, session.steps)),
            user=self._rename_user(session.user),
            queue=session.queue and self._rewrite_name("queue", session.queue),
            name=None,
            settings=self._renamer.rename_body(get_settings_type(session.era), session.settings),
            note=self._rewrite_optional(session.note),
            recorded=self._rewrite_optional(session.recorded),
        )

    def _rewrite_call(self, call: ClientCall) -> ClientCall:
        step = super()._rewrite_call(call).step
        operation, answer = get_cluster_methods()[step.method], step.answer
        request = self._renamer.rename_body(operation.request_type, step.request)
        if answer:  # the RM shortens, lowercases and defaults free text, so its alias would not match
            response = self._renamer.rename_body(
                operation.response_type, select_fields(answer.response, None)
            )
            answer = replace(answer, response=response)
        return ClientCall(replace(step, request=request, answer=answer), self._rename_user(call.user))
