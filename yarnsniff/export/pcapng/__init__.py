"""Exports the selected calls as an annotated pcapng file without secrets."""
