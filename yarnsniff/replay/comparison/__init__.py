"""Compares two outcomes of a plan, and finds the failures in one."""
