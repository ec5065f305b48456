"""The reasons why a wrapped token cannot be unwrapped."""

from yarnsniff.errors import YarnsniffError

NO_KEYTAB = "encrypted, and no key was given (use --keytab, or --decrypt if there is no Kerberos)"
NO_KEY = "encrypted, and --keytab has no key for the server"
NO_PASSWORD = "encrypted, and no key for the token was in an earlier call"
WRONG_KEY_VERSION = "encrypted, and --keytab has the wrong key version"
WRONG_KEY = "encrypted, and --keytab has the wrong key"
NO_HANDSHAKE = "encrypted, and the handshake was not captured"
CAPTURE_GAP = "encrypted, and a gap in the capture desynchronized the cipher"
BAD_MAC = "the MAC does not match, so the captured bytes differ from those sent"
UNSUPPORTED_MECHANISM = "wrapped by an unsupported mechanism or cipher"


class UnwrapError(YarnsniffError):
    """`reason` is one of the constants above, and is used as a counter name. `detail` appends `context`."""

    def __init__(self, reason: str, context: str | None = None) -> None:
        super().__init__(reason)
        self.reason, self.context = reason, context

    @property
    def detail(self) -> str:
        return f"{self.reason}: {self.context}" if self.context else self.reason

    def copy(self) -> UnwrapError:
        """Return a new instance to raise. Re-raising grows the traceback, which retains the tokens."""
        return UnwrapError(self.reason, self.context)
