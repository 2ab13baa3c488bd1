"""The regret plot."""

import io
import warnings
from collections.abc import Mapping
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from linucb.data.arrays import Floats, Ints
from linucb.evaluation.simulation import margin
from linucb.report.text import cell, printable

# Okabe and Ito's, which stay apart for colour-blind readers.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")
_DASHES = ("-", "--", ":", "-.")


def regret_plot(rounds: Ints, curves: Mapping[str, Floats], caption: str, measure: str, kind: str) -> bytes:
    """Each curve is (runs, len(rounds)). `kind` is the file format."""
    # Otherwise a file name with dollar signs in it is typeset as a formula.
    style: dict[Any, Any] = {"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none"}
    with rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(9, max(4.2, 0.24 * len(curves))), dpi=130, layout="constrained")
        axes = figure.subplots()
        worst_first = sorted(enumerate(curves.items()), key=lambda item: -item[1][1][:, -1].mean())
        for place, (name, runs) in worst_first:
            mean, colour = runs.mean(axis=0), COLOURS[place % len(COLOURS)]
            dashes = _DASHES[place // len(COLOURS) % len(_DASHES)]
            axes.plot(rounds, mean, dashes, color=colour, label=f"{name}: {cell(float(mean[-1]))}")
            if (reach := margin(runs)) is not None:
                axes.fill_between(rounds, mean - reach, mean + reach, color=colour, alpha=0.18, linewidth=0)
        count = len(next(iter(curves.values())))
        note = f"mean of {count:,} runs, with its 95% interval" if count > 1 else "one run"
        axes.set_title(f"{printable(caption)}\n{note}", loc="left", fontsize=10)
        axes.set(xlabel="rounds", ylabel=f"total {measure}", xlim=(0, rounds[-1]), ylim=(0, None))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        axes.legend(loc="upper left", bbox_to_anchor=(1.01, 1), frameon=False, fontsize=9)
        picture = io.BytesIO()
        figure.savefig(picture, format=kind)
    return picture.getvalue()
