"""Masks secrets in command lines, free text and log tails. Depends on no other module of the package."""
