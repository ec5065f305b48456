"""What `--where` selects: the records for which a JMESPath expression is true."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jmespath
from jmespath.exceptions import JMESPathError, JMESPathTypeError
from jmespath.functions import Functions
from jmespath.parser import ParsedResult

from yarnsniff.dissect.records import Notice, NoticeKind
from yarnsniff.errors import YarnsniffError

_RECORD_KEYS = Notice(NoticeKind.REFUSED, 0.0, 0, "", "", "").to_dict().keys()
# Syntax nodes that evaluate only their first child against the current value.
_CHAIN_NODES = (
    "subexpression",
    "index_expression",
    "projection",
    "filter_projection",
    "value_projection",
    "pipe",
)
_LITERAL_HINT = "write a string as 'text' and a number as `1`"


class _NullSafeFunctions(Functions):
    """Returns null for an argument of the wrong type, because most fields are absent from most records."""

    def call_function(self, function_name: str, resolved_args: Any) -> Any:
        try:
            return super().call_function(function_name, resolved_args)
        except JMESPathTypeError:
            return None


_OPTIONS = jmespath.Options(custom_functions=_NullSafeFunctions())


def make_expression_predicate(expressions: Sequence[str]) -> Callable[[dict[str, Any]], bool]:
    """Return a predicate that accepts a record if any of `expressions` is true for it."""
    compiled = [_compile_expression(expression) for expression in expressions]
    return lambda record: any(_evaluate_expression(expression, record) for expression in compiled)


def _compile_expression(text: str) -> ParsedResult:
    try:
        expression = jmespath.compile(text)
        unknown_keys = [key for key in _iter_record_keys(expression.parsed) if key not in _RECORD_KEYS]
    except (ValueError, RecursionError) as error:
        raise _create_error(text, error) from None
    if unknown_keys:
        raise YarnsniffError(
            f"expression {text!r}: a record has no key {unknown_keys[0]!r}; fields of a body start with"
            f" request. or response., and {_LITERAL_HINT}"
        )
    _evaluate_expression(expression, {})  # reports an unknown function before any input is read
    return expression


def _evaluate_expression(expression: ParsedResult, record: dict[str, Any]) -> bool:
    try:
        value = expression.search(record, _OPTIONS)
    except (JMESPathError, TypeError, ValueError, ArithmeticError, RecursionError) as error:
        raise _create_error(expression.expression, error) from None
    return bool(value) or type(value) in (int, float)  # JMESPath's 0 is true


def _iter_record_keys(node: Any) -> Iterator[str]:
    """Yield the top-level keys that the syntax tree `node` reads."""
    if node["type"] == "field":
        yield node["value"]
    elif node["type"] != "expref":
        for child in node["children"][: 1 if node["type"] in _CHAIN_NODES else None]:
            if isinstance(child, dict):  # the children of a slice are numbers
                yield from _iter_record_keys(child)


def _create_error(text: str, error: Exception) -> YarnsniffError:
    reason = str(error).partition("\n")[0].removesuffix(":").removesuffix(", for expression")
    return YarnsniffError(f"expression {text!r} is invalid: {reason}; {_LITERAL_HINT}")
