"""A Spark data source with the table of `export --parquet`."""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from yarnsniff.dissect import CallFilter, CallReader, Dissector
from yarnsniff.errors import YarnsniffError
from yarnsniff.schema import load_schema_file
from yarnsniff.text import escape_unprintable

try:
    from pyspark.sql.datasource import DataSource, DataSourceReader, InputPartition
    from pyspark.sql.pandas.types import from_arrow_schema
except ImportError:
    raise YarnsniffError(
        "the Spark data source requires pyspark 4 or later: pip install 'yarnsniff[spark]'"
    ) from None

import pyarrow as pa

from yarnsniff.export import table
from yarnsniff.export.directories import find_capture_directories
from yarnsniff.export.s3a import PROPERTY_PREFIX, read_s3a_properties
from yarnsniff.export.splits import DirectorySplit, SplitReadError, choose_split_count, split_directory
from yarnsniff.export.stored_files import DirectoryCaptureFiles

_TABLE_SCHEMAS = {
    "calls": table.ARROW_SCHEMA.append(pa.field("directory", pa.string())),
    "problems": pa.schema(
        {"directory": pa.string(), "file": pa.string(), "problem": pa.string(), "count": pa.int64()}
    ),
}
_FILTER_OPTIONS = (
    "app",
    "container",
    "method",
    "protocol",
    "user",
    "host",
    "where",
    "slower_than",
    "since",
    "until",
)
_BOOLEAN_FILTER_OPTIONS = ("errors", "failures")
_OPTIONS = ("table", *_FILTER_OPTIONS, *_BOOLEAN_FILTER_OPTIONS, "show_secrets", "schema", "keytab", "tasks")
_MAX_TASK_COUNT = 16


class SessionSettings(NamedTuple):
    """What the data source needs from the Spark session, which its Python workers cannot access."""

    filesystem: Any = None
    s3a_properties: Mapping[str, str] = {}
    core_count: int = 1

    def __repr__(self) -> str:
        return "SessionSettings(...)"  # the properties contain keys


def register(spark: Any, filesystem: Any = None) -> None:
    """Register the format "yarnsniff" in the session `spark`, with its current `fs.s3a.*` properties.

    Paths refer to the pyarrow `filesystem`, if given.
    """
    # A Spark Connect session has no JVM, and so no `sparkContext`.
    core_count = spark.sparkContext.defaultParallelism if hasattr(spark, "_jsparkSession") else 1
    settings = SessionSettings(filesystem, read_s3a_properties(spark), core_count)
    # Spark passes only the class and the string options to its Python workers.
    spark.dataSource.register(type("Source", (CaptureSource,), {"settings": settings}))


class _ProblemRow(NamedTuple):
    directory: str
    file: str | None  # None for a problem of the whole stream
    problem: str
    occurrence_count: int


class CaptureSource(DataSource):
    settings = SessionSettings()

    @classmethod
    def name(cls) -> str:
        return "yarnsniff"

    def schema(self) -> Any:
        return from_arrow_schema(_TABLE_SCHEMAS[CaptureReader(self.options, self.settings).table])

    def reader(self, schema: Any) -> CaptureReader:
        return CaptureReader(self.options, self.settings)


class CaptureReader(DataSourceReader):
    """Validates the data source options, and reads each split of a capture directory as a partition."""

    def __init__(
        self, options: Mapping[str, str], settings: SessionSettings = CaptureSource.settings
    ) -> None:
        self._options = values = {name.lower(): value for name, value in options.items()}
        s3a_options = {name: values.pop(name) for name in list(values) if name.startswith(PROPERTY_PREFIX)}
        self._settings = settings._replace(s3a_properties={**settings.s3a_properties, **s3a_options})
        self._paths = [*json.loads(values.pop("paths", "[]")), *filter(None, [values.pop("path", None)])]
        self.table = values.get("table", "calls")
        if not self._paths:
            raise YarnsniffError("load() requires the path of a capture directory")
        if unknown := sorted(values.keys() - _OPTIONS):
            raise YarnsniffError(f"unknown option {unknown[0]!r}; expected one of {', '.join(_OPTIONS)}")
        if self.table not in _TABLE_SCHEMAS:
            raise YarnsniffError(f"unknown table {self.table!r}; expected one of {', '.join(_TABLE_SCHEMAS)}")
        self._show_secrets = self._parse_boolean_option("show_secrets")
        self._task_count = self._parse_task_count()
        self._build_filter()  # an invalid filter fails in load(), not in every task

    def partitions(self) -> Sequence[InputPartition]:
        filesystem, s3a_properties, core_count = self._settings
        directories = find_capture_directories(self._paths, filesystem, s3a_properties)
        total_size = sum(directory.total_size for directory in directories)
        return [
            InputPartition(split)
            for directory in directories
            for split in split_directory(
                directory,
                self._task_count or choose_split_count(directory.total_size, total_size, core_count),
            )
        ]

    def read(self, partition: InputPartition) -> Iterator[Any]:
        split: DirectorySplit = partition.value
        directory = split.directory
        source, problems = DirectoryCaptureFiles(directory), []
        reader = CallReader(source, self._build_dissector(), self._build_filter())
        results = split.iter_results(reader, source.read_errors)
        try:
            for batch in table.iter_record_batches(filter(None, map(table.make_row, results))):
                if self.table == "calls":
                    columns = [*batch.columns, pa.repeat(directory.path, batch.num_rows)]
                    yield pa.record_batch(columns, schema=_TABLE_SCHEMAS["calls"])
        except SplitReadError:
            raise
        except YarnsniffError as error:  # no file has a link type that can be read
            problems.append(_ProblemRow(directory.path, None, str(error), 1))
        if not split.is_last:  # the last split reads all files, and reports their problems
            return
        problems += [
            _ProblemRow(directory.path, *file_problem, 1) for file_problem in source.iter_file_problems()
        ]
        for problem in problems:
            path = problem.file or problem.directory
            logging.getLogger("yarnsniff").warning(
                "yarnsniff: %s", escape_unprintable(f"{path}: {problem.problem}")
            )
        if self.table == "problems":
            yield from map(tuple, problems)
            yield from ((directory.path, None, *problem_count) for problem_count in reader.problems.items())

    def _build_dissector(self) -> Dissector:
        schema, keytabs = self._options.get("schema"), self._options.get("keytab")
        return Dissector(
            schema=load_schema_file(schema) if schema else None,
            show_secrets=self._show_secrets,
            keytabs=keytabs.split(",") if keytabs else (),
        )

    def _build_filter(self) -> CallFilter:
        filters: dict[str, Any] = {
            name: self._options[name] for name in _FILTER_OPTIONS if name in self._options
        }
        filters |= {name: self._parse_boolean_option(name) for name in _BOOLEAN_FILTER_OPTIONS}
        return CallFilter(**filters)

    def _parse_task_count(self) -> int | None:
        """Return the number of tasks for each directory, or None if it depends on the directory's size."""
        value = self._options.get("tasks")
        if value is not None and not (value.isdecimal() and 1 <= int(value) <= _MAX_TASK_COUNT):
            raise YarnsniffError(
                f"option tasks must be an integer from 1 to {_MAX_TASK_COUNT}, got {value!r}"
            )
        if self.table == "problems":  # its counts are of the whole stream
            return 1
        return int(value) if value else None

    def _parse_boolean_option(self, name: str) -> bool:
        value = self._options.get(name, "false").lower()
        if value not in ("true", "false"):
            raise YarnsniffError(f"option {name} must be true or false, got {value!r}")
        return value == "true"
