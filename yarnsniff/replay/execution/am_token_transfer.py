"""Obtains an AM token through a managed AM container whose only task is to send that token to the replay.

With Kerberos, the RM returns an unmanaged AM's token only to a caller whose full principal equals the
application's short user name, which requires a proxy user setting. A managed AM receives its token in a file.
"""

import os
from base64 import b64encode
from contextlib import suppress

from yarnsniff.replay.errors import ReplayError
from yarnsniff.replay.execution.download_stub import DownloadStub
from yarnsniff.schema import BodyError
from yarnsniff.yarn.protocols import Fields
from yarnsniff.yarn.tokens import read_credentials

UNREACHABLE_DIAGNOSTICS = "exitCode: 113"  # in the application's diagnostics if the script cannot connect
_PAD_SIZE = 4096  # bytes; the token file has about 200
_SCRIPT_VARIABLE = "YARNSNIFF_TOKEN_SCRIPT"

# Sends the token file, encrypted with a one-time pad. The container runs until the connection closes.
_SCRIPT_TEMPLATE = """\
exec 3<>/dev/tcp/{host}/{port} || exit 113
pad={pad} line= offset=0
for byte in $(od -An -v -tu1 -N{size} "$HADOOP_TOKEN_FILE_LOCATION"); do
  printf -v line %s%02x "$line" $((byte ^ 16#${{pad:offset:2}}))
  offset=$((offset + 2))
done
echo {password}$line >&3
read -r <&3
exit 0
"""


class AmTokenTransfer:
    """One transfer of an AM token. The container connects to `download_stub`."""

    def __init__(self, download_stub: DownloadStub) -> None:
        self._download_stub, self._pad = download_stub, os.urandom(_PAD_SIZE)

    def build_submission_fields(self) -> Fields:
        """Return the fields of an application submission context that launch the container."""
        host, port = self._download_stub.address
        script = _SCRIPT_TEMPLATE.format(
            host=host, port=port, pad=self._pad.hex(), size=_PAD_SIZE, password=self._download_stub.password
        )
        launch_context = {
            # Commands are logged and visible in ps, so the script with the pad is in the environment.
            "environment": [{"key": _SCRIPT_VARIABLE, "value": b64encode(script.encode()).decode()}],
            "command": [f"printenv {_SCRIPT_VARIABLE} | base64 -d | bash"],
        }
        resource = {"memory": 128, "virtual_cores": 1}
        return {"am_container_spec": launch_context, "resource": resource, "maxAppAttempts": 1}

    def get_token(self) -> Fields | None:
        """Return the decrypted AM token, or None if the container has not sent its token file yet."""
        if self._download_stub.token_payload is None:
            return None
        with suppress(ValueError, BodyError):
            ciphertext = bytes.fromhex(self._download_stub.token_payload)
            plaintext = bytes(byte ^ key for byte, key in zip(ciphertext, self._pad, strict=False))
            for token in read_credentials(plaintext):
                if token.kind == "YARN_AM_RM_TOKEN":
                    secrets = {"identifier": token.identifier, "password": token.password}
                    return {name: b64encode(value).decode() for name, value in secrets.items()}
        raise ReplayError("the token file of the AM's container has no YARN_AM_RM_TOKEN")
