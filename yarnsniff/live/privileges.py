"""Drops root privileges once the capture sockets are open."""

import os
import pwd

from yarnsniff.errors import YarnsniffError


def find_user(name_or_id: str) -> pwd.struct_passwd:
    try:
        return pwd.getpwuid(int(name_or_id)) if name_or_id.isdecimal() else pwd.getpwnam(name_or_id)
    except KeyError, OverflowError:
        raise YarnsniffError(f"--run-as: there is no user {name_or_id}") from None


def drop_privileges(user: pwd.struct_passwd) -> None:
    """Switch permanently to the ids and groups of `user`."""
    if os.geteuid() == user.pw_uid:
        return
    try:
        os.initgroups(user.pw_name, user.pw_gid)
        os.setgid(user.pw_gid)
        os.setuid(user.pw_uid)
    except PermissionError:
        raise YarnsniffError(f"--run-as: only root can switch to user {user.pw_name}") from None
