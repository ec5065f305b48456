"""Write failures.toml, which has one table for each recorded scenario."""

import json
import tomllib

HEADER = "# Written by tests/lab/frameworks from the logs of each job. README.md describes the keys.\n"


def update_manifest(path, name, entry):
    """Add or replace the table `name` in the manifest at `path`."""
    entries = (tomllib.loads(path.read_text()) if path.exists() else {}) | {name: entry}
    path.write_text(HEADER + "".join(_format_entry(*item) for item in sorted(entries.items())))


def _format_entry(name, entry):
    tables = [(f"[{name}]", {key: value for key, value in entry.items() if key != "attempts"})]
    tables += [(f"[[{name}.attempts]]", attempt) for attempt in entry.get("attempts", [])]
    return "".join(
        f"\n{header}\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in table.items())
        for header, table in tables
    )
