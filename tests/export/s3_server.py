"""A real S3 server on loopback: SeaweedFS."""

import json
import socket
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from yarnsniff.lab.polling import wait_for

ACCESS_KEY, SECRET_KEY = "yarnsniff-access-5d1c", "yarnsniff/secret+9b2e"
REGION = "us-east-1"
BUCKET = "fleet"
# With these, an AWS client neither asks the instance metadata service nor reads the user's profile.
CLIENT_ENVIRONMENT = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_REGION": REGION,
    "AWS_CONFIG_FILE": "/dev/null",
    "AWS_SHARED_CREDENTIALS_FILE": "/dev/null",
}
_SERVICES = ("master", "volume", "filer", "s3")
_PORT_OPTIONS = [f"{service}.port{suffix}" for service in _SERVICES for suffix in ("", ".grpc")]


def find_free_ports(count):
    with ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in listeners]


@contextmanager
def run_s3_server(directory):
    """Run a server that stores its data in `directory`. Yield its endpoint, and a file system on BUCKET."""
    from pyarrow import fs

    credentials = [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]
    identity = {"name": "test", "credentials": credentials, "actions": ["Admin", "Read", "List", "Write"]}
    (directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
    ports = dict(zip(_PORT_OPTIONS, find_free_ports(len(_PORT_OPTIONS)), strict=True))
    options = ports | {
        "dir": ".",
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "master.telemetry": "false",
        "master.volumeSizeLimitMB": 64,
        "filer.localSocket": "filer.sock",
        "s3": "true",
        "s3.config": "s3.json",
        "s3.ip.bind": "127.0.0.1",
        "s3.localSocket": "s3.sock",
        "s3.port.iceberg": 0,
    }
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    filesystem = fs.S3FileSystem(
        access_key=ACCESS_KEY,
        secret_key=SECRET_KEY,
        region=REGION,
        endpoint_override=endpoint,
        allow_bucket_creation=True,
    )

    def write_marker():
        assert server.poll() is None, (directory / "log").read_text()
        with suppress(OSError):
            filesystem.create_dir(BUCKET)
            with filesystem.open_output_stream(f"{BUCKET}/_READY") as stream:
                return stream.write(b"ready")
        return None

    command = ["weed", "server", *(f"-{name}={value}" for name, value in options.items())]
    with (
        (directory / "log").open("wb") as log,
        subprocess.Popen(command, cwd=directory, stdout=log, stderr=log) as server,
    ):
        try:
            wait_for(write_marker, "the S3 server")
            yield endpoint, fs.SubTreeFileSystem(BUCKET, filesystem)
        finally:
            server.kill()
            for service in _SERVICES:  # no option moves these sockets
                Path(f"/tmp/seaweedfs-{service}-grpc-{ports[f'{service}.port.grpc']}.sock").unlink(
                    missing_ok=True
                )
