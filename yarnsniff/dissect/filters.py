"""The call filters that all commands share.

A result must match every filter, and any one of a filter's values.
"""

import ipaddress
import re
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from operator import attrgetter
from typing import Any

from yarnsniff.dissect.application_filter import list_path_applications, make_application_predicate
from yarnsniff.dissect.call import Call
from yarnsniff.dissect.records import Notice, NoticeKind
from yarnsniff.dissect.times import TimeValue, make_time_test
from yarnsniff.errors import YarnsniffError

_SECONDS_PER_UNIT = {
    "": 1.0,
    "us": 1e-6,
    "ms": 1e-3,
    "s": 1.0,
    "m": 60.0,
    "min": 60.0,
    "h": 3600.0,
    "d": 86400.0,
}

_Predicate = Callable[[Any], bool]
FilterValues = str | Sequence[str]


def parse_duration(text: str | float) -> float:
    """Return the seconds in `text`: `250ms`, `2s`, `5m` or a plain number of seconds."""
    match = (
        re.fullmatch(r"(\d+\.?\d*|\.\d+) ?([a-z]*)", text.strip().lower()) if isinstance(text, str) else None
    )
    if match and match[2] in _SECONDS_PER_UNIT:
        return float(match[1]) * _SECONDS_PER_UNIT[match[2]]
    if isinstance(text, str):
        raise YarnsniffError(f"{text!r} is not a duration like 250ms, 2s or 5m")
    return text


class CallFilter:
    """A predicate over calls and notices, whose keywords are the command-line filters.

    It is falsy if none is set.
    """

    def __init__(
        self,
        *,
        app: FilterValues = (),
        container: FilterValues = (),
        method: FilterValues = (),
        protocol: FilterValues = (),
        user: FilterValues = (),
        host: FilterValues = (),
        errors: bool = False,
        failures: bool = False,
        where: FilterValues = (),
        slower_than: str | float | None = None,
        since: TimeValue | None = None,
        until: TimeValue | None = None,
    ) -> None:
        # Pairs of predicates for calls and for notices. A notice has no method and no latency.
        self._predicates: list[tuple[_Predicate, _Predicate]] = []
        if is_method := _match_any(method, _make_name_predicate):
            self._predicates.append((lambda call: is_method(call.operation.method), _reject_notice))
        if errors:
            self._predicates.append((_has_failed, _is_failure_notice))
        if slower_than is not None:
            threshold = parse_duration(slower_than)
            self._predicates.append(
                (lambda call: call.waited > threshold and not _is_response_lost(call), _reject_notice)
            )
        if is_host := _match_any(host, _make_host_predicate):
            self._add_common_predicate(lambda result: is_host(result.client) or is_host(result.server))
        if since is not None or until is not None:
            is_in_range = make_time_test(since, until)
            self._add_common_predicate(lambda result: is_in_range(result.time))
        self._add_attribute_predicate(
            _match_any(protocol, lambda text: _make_name_predicate(f"*{text}*")), "protocol", "interface"
        )
        self._add_attribute_predicate(_match_any(user, _make_user_predicate), "user")
        if is_application := _match_any(app, make_application_predicate):
            self._predicates.append(
                (
                    lambda call: (
                        is_application(call.application)
                        or any(map(is_application, list_path_applications(call)))
                    ),
                    lambda notice: bool(notice.connection) and is_application(notice.connection.application),
                )
            )
        self._add_body_predicates(container, failures, where)

    def __bool__(self) -> bool:
        return bool(self._predicates)

    def __call__(self, result: Call | Notice) -> bool:
        is_notice = isinstance(result, Notice)
        return all(predicates[is_notice](result) for predicates in self._predicates)

    def _add_body_predicates(self, container: FilterValues, failures: bool, where: FilterValues) -> None:
        """Add the filters that decode bodies. Their imports are deferred, to keep the start-up fast."""
        if container:
            from yarnsniff.dissect.container_filter import iter_container_ids, make_container_predicate

            is_container = _match_any(container, make_container_predicate)
            assert is_container
            self._predicates.append(
                (lambda call: any(map(is_container, iter_container_ids(call))), _reject_notice)
            )
        if failures:
            from yarnsniff.dissect.failure_filter import make_failure_predicate

            reports_failure = make_failure_predicate()
            self._predicates.append(
                (lambda call: _has_failed(call) or reports_failure(call), _is_failure_notice)
            )
        if where:
            from yarnsniff.dissect.expression_filter import make_expression_predicate

            matches = make_expression_predicate([where] if isinstance(where, str) else where)
            self._add_common_predicate(lambda result: matches(result.to_dict()))

    def _add_common_predicate(self, predicate: _Predicate) -> None:
        self._predicates.append((predicate, predicate))

    def _add_attribute_predicate(
        self, matches: _Predicate | None, name: str, alternate_name: str | None = None
    ) -> None:
        """Add a filter on the attribute `name` of a call or a notice's connection, or on a call's
        `alternate_name`.
        """
        if matches:
            get_value, get_alternate = attrgetter(name), alternate_name and attrgetter(alternate_name)
            self._predicates.append(
                (
                    lambda call: (
                        matches(get_value(call)) or bool(get_alternate and matches(get_alternate(call)))
                    ),
                    lambda notice: bool(notice.connection) and matches(get_value(notice.connection)),
                )
            )


def _reject_notice(notice: Notice) -> bool:
    return False


def _is_failure_notice(notice: Notice) -> bool:
    return notice.kind is not NoticeKind.ENCRYPTED


def _has_failed(call: Call) -> bool:
    return call.status != "SUCCESS" and not _is_response_lost(call)


def _is_response_lost(call: Call) -> bool:
    return call.rpc_response is None and call.missed


def _match_any(values: FilterValues, make_predicate: Callable[[str], _Predicate]) -> _Predicate | None:
    """Return a cached predicate that matches any of the comma-separated `values`; None if it is empty."""
    value_list: Iterable[str] = [values] if isinstance(values, str) else values
    predicates = [
        make_predicate(part.strip()) for value in value_list for part in value.split(",") if part.strip()
    ]
    if not predicates:
        if values:
            raise YarnsniffError(f"a filter has an empty value: {values!r}")
        return None
    return lru_cache(maxsize=4096)(
        lambda value: value is not None and any(predicate(value) for predicate in predicates)
    )


def _make_name_predicate(pattern: str) -> _Predicate:
    return lambda name: fnmatchcase(name.lower(), pattern.lower())


def _make_user_predicate(name: str) -> _Predicate:
    """Return a predicate that matches the user `name`, also as a Kerberos principal."""
    return lambda user: user == name or user.startswith((f"{name}@", f"{name}/"))


def _make_host_predicate(text: str) -> _Predicate:
    """Return a predicate over `host:port` for an address, a network, ADDRESS:PORT or :PORT."""
    port_match = re.fullmatch(r"(?:\[(.+)\]|([^:]*)):(\d+)", text)
    address, port = (
        (port_match[1] or port_match[2], int(port_match[3])) if port_match else (text.strip("[]"), None)
    )
    if port is not None and port > 65535:
        raise YarnsniffError(f"{text!r}: port must be at most 65535, got {port}")
    try:
        network = ipaddress.ip_network(address, strict=False) if address else None
    except ValueError:
        raise YarnsniffError(
            f"{text!r} is not an address, a network, ADDRESS:PORT or :PORT (names are not looked up)"
        ) from None

    def matches_endpoint(endpoint: str) -> bool:
        host, _, endpoint_port = endpoint.rpartition(":")
        return port in (None, int(endpoint_port)) and (
            not network or ipaddress.ip_address(host.strip("[]")) in network
        )

    return matches_endpoint
