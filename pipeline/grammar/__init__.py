"""Moved to `pipeline.options`."""

from pipeline.options import parse

__all__ = ["parse"]
