"""Timing models beside each other, beside their peers and beside the machine's limits, in one run."""

from .report import Comparison, Report
from .run import benchmark, compare

__all__ = ["Comparison", "Report", "benchmark", "compare"]
