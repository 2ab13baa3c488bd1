"""Refusing a model that cannot fit in memory, before it is built."""

import os
from functools import cache

from linucb.errors import LinUCBError
from linucb.features.settings import Settings

_COPIES = 2  # a model is held once as snapshots, and once more to be written or scored


@cache
def machine_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def check_memory(arms: int, settings: Settings) -> None:
    """Each arm has A⁻¹ over its own features, and a ledger over them all."""
    encoder, arms = settings.encoder, 1 if settings.shared_only else arms
    needed = _COPIES * 8 * arms * (encoder.own**2 + (encoder.dimension + 1) ** 2)
    if needed > machine_memory():
        raise LinUCBError(
            f"a model of {arms:,} arms and {encoder.dimension:,} features needs at least "
            f"{needed / 1e9:,.1f} GB of memory, and this machine has {machine_memory() / 1e9:,.1f} GB. "
            "Memory grows with the square of the features, so use fewer, or use --shared-only"
        )
