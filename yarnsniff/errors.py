"""The base exception. Any other exception that leaves the package is a bug."""


class YarnsniffError(Exception):
    """An error that the user can correct. Its message is one line that names the cause."""
