"""Trigger common YARN incidents on real clusters, and record them for captures/incidents."""
