"""A temporary Kerberos realm on an MIT KDC."""

import secrets
from collections.abc import Iterable
from pathlib import Path

from yarnsniff.lab.commands import run_command

REALM = "LAB.EXAMPLE"
PORT = 8800  # 88 would need root
USERS = ("alice", "bob")

KRB5_CONF = """\
[libdefaults]
default_realm = {realm}
dns_lookup_kdc = false
dns_lookup_realm = false
dns_canonicalize_hostname = false
qualify_shortname = ""
rdns = false
udp_preference_limit = 1

[kdcdefaults]
kdc_listen = {address}
kdc_tcp_listen = {address}

[realms]
{realm} = {{
  kdc = {address}
  database_name = {directory}/principal
  key_stash_file = {directory}/stash
}}
"""


def create_realm(directory: Path, kdc_ip: str, service_hosts: Iterable[str], env: dict[str, str]) -> None:
    """Write krb5.conf, the database, `yarn.keytab` for the daemons and a keytab for each user."""
    configuration = KRB5_CONF.format(realm=REALM, address=f"{kdc_ip}:{PORT}", directory=directory)
    (directory / "krb5.conf").write_text(configuration)
    run_command(["kdb5_util", "create", "-s", "-P", secrets.token_hex()], env=env)
    script = "".join(
        f"addprinc -randkey {principal}\n"
        f"ktadd -k {directory}/{principal.partition('/')[0]}.keytab {principal}\n"
        for principal in [*USERS, *(f"yarn/{host}" for host in service_hosts)]
    )
    run_command(["kadmin.local"], input=script, env=env)
