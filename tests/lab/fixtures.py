"""pytest fixtures that provide clusters. Mark a test that uses one `needs("jdk17", "mvn")`."""

from contextlib import ExitStack

import pytest

from yarnsniff.lab import Cluster


@pytest.fixture(scope="session")
def shared_cluster():
    """`shared_cluster("2.7.7", nodes=2)` returns one cluster per set of arguments, started on first use.

    Tests must not kill, restart or reconfigure its daemons.
    """
    clusters = {}
    with ExitStack() as stack:

        def get_cluster(*args, **options):
            cluster = Cluster(*args, **options)
            key = repr(cluster)
            if key not in clusters:
                clusters[key] = stack.enter_context(cluster)
            return clusters[key]

        yield get_cluster


@pytest.fixture(scope="session")
def cluster(shared_cluster):
    """Hadoop 3.4.2 with one node and the Capacity scheduler, shared by all tests."""
    return shared_cluster("3.4.2")


@pytest.fixture
def fresh_cluster():
    """`fresh_cluster("2.7.7")` starts a cluster that is removed when the test ends."""
    with ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(Cluster(*args, **options))
