"""Runs the fuzz targets without atheris, on some of their seeds and on every past finding."""

from itertools import islice
from pathlib import Path
from random import Random

import pytest

from tests.fuzz.targets import TARGETS

FINDINGS = sorted(Path(__file__).with_name("findings").glob("*/*"))
MAX_SEED_COUNT = 60


@pytest.mark.parametrize("name", TARGETS)
def test_target_with_seeds_and_mutations_raises_no_unexpected_error(name):
    target, random = TARGETS[name], Random(0)

    def mutate_bytes(data):
        offset = random.randint(0, len(data))
        return data[:offset] + random.randbytes(1) + data[offset + 1 :]

    seeds = list(islice(target.iter_seeds(), MAX_SEED_COUNT))
    assert seeds
    for seed in seeds:
        target.check(seed)
        target.check(target.mutate(seed, random, mutate_bytes) if target.mutate else mutate_bytes(seed))


@pytest.mark.parametrize("path", FINDINGS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_target_with_past_finding_raises_no_unexpected_error(path):
    TARGETS[path.parent.name].check(path.read_bytes())
