"""Fuzz one parser with atheris: python -m tests.fuzz NAME [libFuzzer options]. See docs/fuzzing.md."""

import argparse
import importlib
import resource
import sys
import tempfile
import traceback
from pathlib import Path
from random import Random

import atheris

MEMORY_MB = 2048
LIBFUZZER_OPTIONS = {
    "max_total_time": 600,
    "max_len": 16384,
    "timeout": 25,
    "rss_limit_mb": MEMORY_MB,
    "malloc_limit_mb": MEMORY_MB // 4,
    "entropic_scale_per_exec_time": 1,
    "print_final_stats": 1,
}


def save_finding(directory, data, error):
    """Save the smallest input for each exception type and line, so that one bug does not end the run."""
    frames = traceback.extract_tb(error.__traceback__)
    origin = [frame for frame in frames if frame.filename.startswith(str(Path.cwd()))][-1]
    path = directory / f"{type(error).__name__}-{Path(origin.filename).stem}-{origin.lineno}"
    if not path.exists():
        print(f"FINDING {path}", *traceback.format_exception(error), sep="\n", file=sys.stderr)
    if not path.exists() or len(data) < path.stat().st_size:
        path.write_bytes(data)


def create_mutator(target):
    def mutate(data, max_size, seed):
        def mutate_bytes(part):
            return atheris.Mutate(part, len(part) + 64)

        random = Random(seed)
        is_structured = target.mutate and random.random() < 0.75
        return (target.mutate(data, random, mutate_bytes) if is_structured else mutate_bytes(data))[:max_size]

    return mutate


def main():
    # The hook stays active, because the package imports many modules lazily.
    atheris.instrument_imports(include=["yarnsniff"], enable_loader_override=False).__enter__()
    targets = importlib.import_module("tests.fuzz.targets").TARGETS
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("name", choices=targets)
    parser.add_argument("--work", type=Path, default=Path(tempfile.gettempdir(), "yarnsniff-fuzz"))
    arguments, options = parser.parse_known_args()
    target = targets[arguments.name]
    corpus, findings = (arguments.work / arguments.name / part for part in ("corpus", "findings"))
    for directory in (corpus, findings):
        directory.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(target.iter_seeds()):
        (corpus / f"seed-{number}").write_bytes(seed)

    def run_input(data):
        try:
            target.check(data)
        except Exception as error:
            save_finding(findings, data, error)

    # libFuzzer sees single allocations only under a sanitizer. This makes a huge one a MemoryError.
    resource.setrlimit(resource.RLIMIT_AS, (2 * MEMORY_MB << 20,) * 2)
    defaults = [f"-{name}={value}" for name, value in LIBFUZZER_OPTIONS.items()]
    command = [sys.argv[0], *defaults, f"-artifact_prefix={findings}/", *options, str(corpus)]
    atheris.Setup(command, run_input, custom_mutator=create_mutator(target))
    atheris.Fuzz()


main()
