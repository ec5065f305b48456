"""Formats calls, findings and statistics for a terminal."""
