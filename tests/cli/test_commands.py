import sys

import pytest
from click.testing import CliRunner

from yarnsniff.cli import main


@pytest.mark.parametrize("name", ["live", "replay", "minimize", "serve"])
def test_posix_command_on_windows_exits_with_error(monkeypatch, name):
    monkeypatch.setattr(sys, "platform", "win32")
    result = CliRunner().invoke(main, [name])
    assert result.exit_code == 2
    assert result.stderr == f"Error: `{name}` does not run on Windows: use Linux, or WSL\n"
