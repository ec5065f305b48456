"""Reads Hadoop's XML configuration files, with their includes, final properties and ${...} variables."""

import getpass
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit
from xml.etree import ElementTree

from yarnsniff.errors import YarnsniffError

_FILE_NAMES = ("core-site.xml", "yarn-site.xml")  # in load order
_DEFAULT_VALUES = {"yarn.nodemanager.hostname": "0.0.0.0"}
_XINCLUDE_NAMESPACE = "{http://www.w3.org/2001/XInclude}"
_VARIABLE_PATTERN = re.compile(r"\$\{([^}$ ]+)\}")
_ENVIRONMENT_VARIABLE_PATTERN = re.compile(r"env\.(\w+)(?:(:?)-(.*))?")
_MAX_SUBSTITUTION_COUNT = 20  # Hadoop's limit
_MAX_INCLUDE_DEPTH = 20


class _Property(NamedTuple):
    name: str
    value: str
    is_final: bool


class HadoopConfiguration:
    """The properties of core-site.xml and yarn-site.xml in `directory`. Only the second file is required."""

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self.directory = Path(directory)
        self._values: dict[str, str] = {}
        if not (self.directory / "yarn-site.xml").is_file():
            raise YarnsniffError(f"{directory} is not a directory with a yarn-site.xml")
        final_names: set[str] = set()
        for path in filter(Path.exists, (self.directory / name for name in _FILE_NAMES)):
            for name, value, is_final in _iter_properties(parse_xml(path), path, 0):
                if name not in final_names:
                    self._values[name] = value
                if is_final:
                    final_names.add(name)

    def get(self, name: str) -> str:
        """Return the value of property `name` with its variables expanded, or "" if it is not set."""
        value = self._values.get(name, "")
        for _ in range(_MAX_SUBSTITUTION_COUNT):
            match = _VARIABLE_PATTERN.search(value)
            if not match:
                return value.strip()
            value = value.replace(match[0], self._resolve_variable(match[1], name))
        raise YarnsniffError(
            f"{self.directory}: the variables in {name} are circular, "
            f"or need {_MAX_SUBSTITUTION_COUNT} or more substitutions"
        )

    def _resolve_variable(self, variable: str, property_name: str) -> str:
        """Return the value of a property name, `user.name`, or `env.NAME` with `-default` or `:-default`."""
        value = self._values.get(variable, _DEFAULT_VALUES.get(variable))
        if match := _ENVIRONMENT_VARIABLE_PATTERN.fullmatch(variable):
            name, replaces_empty, default = match.groups()
            value = os.environ.get(name)
            value = default if value is None or (replaces_empty and not value) else value
        elif variable == "user.name":
            value = getpass.getuser()
        if value is None:
            raise YarnsniffError(f"{self.directory}: {property_name} uses ${{{variable}}}, which is not set")
        return value


def read_properties(path: Path) -> dict[str, str]:
    """Return the properties of one configuration file, with their variables unexpanded."""
    return {each.name: each.value for each in _iter_properties(parse_xml(path), path, 0)}


def parse_xml(path: Path) -> ElementTree.Element:
    try:
        return ElementTree.parse(path).getroot()
    except ElementTree.ParseError as error:
        raise YarnsniffError(f"{path}: not valid XML: {error}") from error
    except (ValueError, LookupError) as error:  # the declared encoding is unsupported or unknown
        raise YarnsniffError(f"{path}: {error}; save it as UTF-8") from error


def _iter_properties(element: ElementTree.Element, path: Path, depth: int) -> Iterator[_Property]:
    """Yield the properties under `element` in document order. `depth` counts the enclosing includes."""
    if element.tag == "property":
        name, value, final = (element.findtext(key, element.get(key)) for key in ("name", "value", "final"))
        if name and value:
            yield _Property(name.strip(), value, (final or "").strip() == "true")
    elif element.tag == f"{_XINCLUDE_NAMESPACE}include":
        yield from _iter_included_properties(element, path, depth + 1)
    else:
        for child in element:
            yield from _iter_properties(child, path, depth)


def _iter_included_properties(include: ElementTree.Element, path: Path, depth: int) -> Iterator[_Property]:
    """Return the properties of the local file that `include` refers to, or else those of its fallback."""
    url = urlsplit(include.get("href", ""))
    included_path = path.parent / unquote(url.path)
    fallback = include.find(f"{_XINCLUDE_NAMESPACE}fallback")
    if depth > _MAX_INCLUDE_DEPTH:
        raise YarnsniffError(f"{path}: the includes are circular, or nested deeper than {_MAX_INCLUDE_DEPTH}")
    if url.scheme in ("", "file") and included_path.is_file():
        return _iter_properties(parse_xml(included_path), included_path, depth)
    if fallback is None:
        raise YarnsniffError(f"{path}: it includes {url.geturl()}, which is not a local file")
    return _iter_properties(fallback, path, depth)
