"""User names in Kerberos principals."""

import re


def get_short_name(principal: str) -> str:
    """Return the first component of `principal`, as Hadoop's default `auth_to_local` rule does."""
    return re.split("[/@]", principal)[0]
