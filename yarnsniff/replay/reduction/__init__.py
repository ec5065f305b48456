"""Reduces a session to the calls that reproduce its failure. See docs/minimize-and-compare.md."""

from yarnsniff.replay.reduction.minimizer import MinimizationProgress, Minimizer
from yarnsniff.replay.reduction.oracle import Goal

__all__ = ["Goal", "MinimizationProgress", "Minimizer"]
