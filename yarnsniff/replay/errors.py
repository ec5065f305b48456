"""The exceptions that several replay stages share."""

from yarnsniff.errors import YarnsniffError


class ReplayError(YarnsniffError):
    """The replay could not be run. A target whose responses differ from the recording is not an error."""


class TargetUnreachableError(ReplayError):
    """A connection between the replay and a daemon of the target could not be established."""
