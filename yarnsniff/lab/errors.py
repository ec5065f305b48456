"""The lab's exception type."""

from yarnsniff.errors import YarnsniffError

MAX_OUTPUT_LENGTH = 4000


class LabError(YarnsniffError):
    """A lab operation failed. `output` is the failed program's output; its tail becomes a note."""

    def __init__(self, message: str, output: str = "") -> None:
        super().__init__(message)
        self.output = output
        if output:
            self.add_note(output[-MAX_OUTPUT_LENGTH:])
