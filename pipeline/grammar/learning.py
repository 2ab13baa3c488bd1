"""Moved to `pipeline.options.learning`."""

from pipeline.options.learning import BROKER_OPTIONS

__all__ = ["BROKER_OPTIONS"]
