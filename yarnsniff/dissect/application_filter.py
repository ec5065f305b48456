"""What `--app` selects, for every command."""

import re
from collections.abc import Callable

from yarnsniff.dissect.call import Call
from yarnsniff.errors import YarnsniffError
from yarnsniff.schema.field_access import read_field_values
from yarnsniff.wire.fields import as_text
from yarnsniff.yarn.ids import get_application_id

_HDFS_PROTOCOL = "org.apache.hadoop.hdfs.protocol.ClientProtocol"
_PATH_FIELDS = ("src", "dst", "path")
# Spark, Flink and Tez name a staging directory after the application, and MapReduce after the job.
_DIRECTORY_NAME = r"/((?:application|job)_[0-9]+_[0-9]+)(?![^/])"


def make_application_predicate(selector: str) -> Callable[[str], bool]:
    """Return a predicate on application ids.

    `selector` is an application, attempt, container or job id, an application id without its prefix, or the
    application's sequence number.
    """
    if selector.isdecimal():
        return lambda application: int(application.rpartition("_")[2]) == int(selector)
    expected = get_application_id(selector) or get_application_id(f"application_{selector}")
    if expected is None:
        raise YarnsniffError(
            f"{selector!r} is not an id like application_1700000000000_0001, or its last number"
        )
    return expected.__eq__


def list_path_applications(call: Call) -> list[str | None]:
    """Return the applications that have a directory in the paths of `call`, if it is an HDFS client's."""
    request_type = call.request_type
    if call.protocol != _HDFS_PROTOCOL or request_type is None:
        return []
    fields = request_type.descriptor.fields_by_name
    return [
        get_application_id(directory_name)
        for name in _PATH_FIELDS
        if name in fields
        for path in read_field_values(request_type, call.masked_request_body, name)
        if isinstance(path, str | bytes)
        for directory_name in re.findall(_DIRECTORY_NAME, as_text(path))
    ]
