"""The options and the input of `extract`, `replay` and `minimize` for a whole cluster."""

from pathlib import Path

import click

from yarnsniff.cli.options import ReadOptions
from yarnsniff.cli.pipeline_input import iter_calls
from yarnsniff.cli.session_input import require_single_file, run_extraction
from yarnsniff.replay.cluster.anonymization import sanitize_cluster
from yarnsniff.replay.cluster.extraction import extract_cluster
from yarnsniff.replay.cluster.file_format import is_cluster_file, load
from yarnsniff.replay.cluster.model import ClusterSession
from yarnsniff.replay.session.file_format import is_session_file
from yarnsniff.schema.json_codec import json_cache

_JSON_CACHE_SIZE = 4 << 20  # bytes; only a long capture fills the default, so memory would grow with length
SCHEDULER_FILE_TYPE = click.Path(exists=True, dir_okay=False, path_type=Path)
CLUSTER_OPTION = click.option(
    "--cluster",
    "is_cluster",
    is_flag=True,
    help="Use every node, client and application in a ResourceManager's capture.",
)
SCHEDULER_FILE_OPTION = click.option(
    "--scheduler-file",
    type=SCHEDULER_FILE_TYPE,
    metavar="XML",
    help="With --cluster: the lab's Capacity or Fair scheduler file.  [default: the recorded queues]",
)


def is_cluster_input(options: ReadOptions, is_cluster: bool) -> bool:
    """Return True for --cluster, or for a cluster file, which implies it."""
    return is_cluster or any(map(is_cluster_file, options.captures))


def reject_options(reason: str, **values: object) -> None:
    """Raise UsageError for the first option in `values` that is set. The message continues with `reason`."""
    for name, value in values.items():
        if value:
            raise click.UsageError(f"--{name.replace('_', '-')} {reason}")


def read_cluster(options: ReadOptions, jobs: int | None = 1) -> ClusterSession:
    """Return the cluster session in the captures or the cluster file of `options`, without secrets."""
    json_cache.MAX_TOTAL_SIZE = _JSON_CACHE_SIZE
    if any(map(is_session_file, options.captures)):
        return sanitize_cluster(load(require_single_file(options)))
    return run_extraction(options, jobs, lambda pipeline: extract_cluster(iter_calls(pipeline), pipeline))
