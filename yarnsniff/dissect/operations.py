"""Resolves a method signature to its `Operation`: body types, summarizer and call hook."""

from collections import defaultdict
from collections.abc import Callable
from functools import cached_property, partial

from yarnsniff.dissect import attribution, era_selection
from yarnsniff.dissect.call import Call, Operation
from yarnsniff.dissect.context import DissectionContext
from yarnsniff.dissect.summarizer import build_summarizer
from yarnsniff.schema import BodyType, MethodSchema, Schema, load_era
from yarnsniff.wire.events import AVRO, WRITABLE, MethodSignature
from yarnsniff.wire.v9 import ERA

__all__ = ["WRITABLE_PROBLEM", "Operation", "OperationCatalog"]

WRITABLE_PROBLEM = "the bodies are Java Writables, which have no schema"
_MAX_OPERATION_COUNT = 10_000
_EMPTY_MESSAGE = "hadoop.common.GetServiceStatusRequestProto"  # has no fields, so all are shown by number


class _LazyOperation(Operation):
    """Compiles its application finder and its summarizer on first use, because many commands need neither."""

    @cached_property
    def find_application(self) -> Callable[[Call], str | None]:
        if self.method and self.request_type and self.response_type:
            return attribution.build_application_finder(self.method, self.request_type, self.response_type)
        return super().find_application

    @cached_property
    def summarize(self) -> Callable[[Call], str]:
        return build_summarizer(self)


class OperationCatalog(dict[MethodSignature, Operation]):
    """Builds and caches the operation of each signature. `schema` takes precedence over the bundled one."""

    def __init__(self, context: DissectionContext, schema: Schema | None = None) -> None:
        self._context = context
        self._schema = schema
        self.unknown_operation = self._build_operation(MethodSignature(None, None, ERA))
        # Scanned without waiting for the response, which may come after a repeat of the request's secrets.
        self.unscanned_requests: defaultdict[Operation, list[bytes]] = defaultdict(list)

    def __missing__(self, signature: MethodSignature) -> Operation:
        if len(self) >= _MAX_OPERATION_COUNT:
            self.clear()
        operation = self[signature] = self._build_operation(signature)
        return operation

    @cached_property
    def _empty_body_type(self) -> BodyType:
        return load_era(ERA).type(_EMPTY_MESSAGE)

    def _build_operation(self, signature: MethodSignature) -> Operation:
        operation = _LazyOperation(self._context, signature)
        if signature.era == WRITABLE:
            operation.problem = WRITABLE_PROBLEM
        elif signature.era.startswith(AVRO):
            from yarnsniff.dissect import avro  # deferred, because it imports fastavro

            avro.configure_operation(operation, signature, self, self._empty_body_type.descriptor)
        elif method := self._find_method(signature):
            _, operation.request_type, operation.response_type = method
            if signature.era == ERA:
                operation.call_hook = attribution.CALL_HOOKS.get(method.name)
            else:
                operation.call_hook = partial(era_selection.select_era, self)
        elif signature.protocol and signature.method:
            operation.request_type = operation.response_type = self._empty_body_type
            operation.problem = "the method is in no schema, so fields are shown by number (see --schema)"
        elif signature.method and signature.era != ERA:
            if method := _find_unique_method(signature.era, signature.method):
                _, operation.request_type, operation.response_type = method
            operation.problem = "the protocol's name is not in the capture"
        return operation

    def _find_method(self, signature: MethodSignature) -> MethodSchema | None:
        protocol, name, era = signature
        if protocol is None or name is None:
            return None
        imported = self._schema.get_method(protocol, name) if self._schema and era == ERA else None
        return imported or load_era(era).get_method(protocol, name)


def _find_unique_method(era: str, name: str) -> MethodSchema | None:
    """Return the method `name` of any protocol in `era`, or None if protocols define it differently.

    Version 5 names the protocol only once per connection, so a capture that starts mid-stream lacks it.
    """
    schema = load_era(era)
    methods = {schema.get_method(protocol, name) for protocol in schema.get_protocols()} - {None}
    return methods.pop() if len(methods) == 1 else None
