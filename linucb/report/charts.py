"""Confidence ellipses and a timeline, laid out in the coordinates of an SVG picture."""

import math
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from linucb.data.arrays import Floats
from linucb.evaluation.uncertainty import Ellipse

LEFT, TOP, WIDTH, HEIGHT = 62, 8, 240, 200  # of the plotting area


class Shape(NamedTuple):
    x: float
    y: float
    long: float  # the half axes
    short: float
    degrees: float


class Chart(NamedTuple):
    names: Sequence[str]  # across, and up
    across: list[tuple[float, str]]  # the ticks: where, and what is written there
    up: list[tuple[float, str]]
    shapes: list[Shape]
    box: tuple[int, int, int, int] = (LEFT, TOP, WIDTH, HEIGHT)


def chart(ellipses: Sequence[Ellipse], names: Sequence[str]) -> Chart:
    lows = np.min([ellipse.centre - ellipse.reach for ellipse in ellipses], axis=0)
    highs = np.max([ellipse.centre + ellipse.reach for ellipse in ellipses], axis=0)
    pad = 0.08 * np.maximum(highs - lows, 1e-9 * np.abs(highs) + 1e-200)
    lows, highs = lows - pad, highs + pad
    scale, corner = np.array([WIDTH, -HEIGHT]) / (highs - lows), np.array([LEFT, TOP + HEIGHT])
    across, up = (
        [
            (round(corner[i] + scale[i] * (tick - lows[i]), 1), text)
            for tick, text in _ticks(lows[i], highs[i])
        ]
        for i in range(2)
    )
    shapes = [_shape(corner + scale * (e.centre - lows), scale[:, None] * e.axes) for e in ellipses]
    return Chart(names, across, up, shapes)


class Timeline(NamedTuple):
    across: list[tuple[float, str]]
    up: list[tuple[float, str]]
    points: list[tuple[float, float, float]]  # where, and the value
    box: tuple[int, int, int, int] = (LEFT - 20, TOP, WIDTH + 20, HEIGHT)


def timeline(series: Sequence[tuple[int, float]]) -> Timeline:
    """Of values at ascending times, in seconds since 1970. The scale takes in zero."""
    left, top, width, height = Timeline([], [], []).box
    start, span = series[0][0], max(2, series[-1][0] - series[0][0])
    low, high = min(0.0, *(value for _, value in series)), max(0.0, *(value for _, value in series))
    high += 0.08 * (high - low) if high - low > 1e-200 else 1.0
    spelling = "%H:%M:%S" if span < 3600 else "%H:%M" if span < 86400 else "%d %b %H:%M"

    def x(moment: float) -> float:
        return round(left + width * (moment - start) / span, 1)

    def y(value: float) -> float:
        return round(top + height * (high - value) / (high - low), 1)

    moments = (start, start + span // 2, start + span)
    return Timeline(
        [(x(moment), time.strftime(spelling, time.gmtime(moment))) for moment in moments],
        [(y(tick), text) for tick, text in _ticks(low, high)],
        [(x(moment), y(value), value) for moment, value in series],
    )


def _shape(centre: Floats, axes: Floats) -> Shape:
    directions, lengths, _ = np.linalg.svd(axes)
    degrees = math.degrees(math.atan2(directions[1, 0], directions[0, 0]))
    # A browser does not draw an ellipse with a half axis of 0 at all.
    return Shape(*(round(float(value), 2) for value in (*centre, *np.maximum(lengths, 0.05), degrees)))


def _ticks(low: float, high: float) -> list[tuple[float, str]]:
    """Two to four round numbers."""
    power = 10.0 ** math.floor(math.log10((high - low) / 4))
    step = next(power * factor for factor in (1, 2, 2.5, 5, 10, 20) if (high - low) / (power * factor) <= 4)
    counts = range(math.ceil(low / step), math.floor(high / step) + 1)
    return [(count * step, f"{count * step:.12g}") for count in counts]
