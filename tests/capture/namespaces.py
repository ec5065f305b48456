"""A private network namespace with veth pairs, so that live capture sees only what a test sends."""

import os
import subprocess
from contextlib import contextmanager


class Namespace:
    """A network namespace in which packets sent on `in0` and `in1` arrive on `eth0` and `eth1`."""

    def __init__(self, name):
        self.command_prefix = ["ip", "netns", "exec", name]

    def run(self, *arguments, **options):
        return subprocess.run(
            [*self.command_prefix, *map(str, arguments)], check=True, capture_output=True, **options
        )

    def start(self, *arguments, **options):
        return subprocess.Popen([*self.command_prefix, *map(str, arguments)], **options)


@contextmanager
def create_namespace():
    name = f"yarnsniff-{os.urandom(4).hex()}"
    subprocess.run(["ip", "netns", "add", name], check=True)
    try:
        commands = ["link set dev lo up"]
        for pair in "01":
            commands.append(f"link add name in{pair} mtu 65535 type veth peer name eth{pair} mtu 65535")
            for device in (f"in{pair}", f"eth{pair}"):
                commands += [f"link set dev {device} addrgenmode none", f"link set dev {device} up"]
        created_namespace = Namespace(name)
        created_namespace.run("ip", "-batch", "-", input="\n".join([*commands, ""]), text=True)
        yield created_namespace
    finally:
        subprocess.run(["ip", "netns", "del", name], check=True)
