"""Prometheus metrics of `live`. See docs/prometheus.md."""
