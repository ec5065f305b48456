"""Turns a session into the calls that replay it. A plan needs no target."""
