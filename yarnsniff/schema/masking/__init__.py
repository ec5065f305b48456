"""Overwrites secrets in the bytes of a body, and masks known secrets wherever they are repeated."""
