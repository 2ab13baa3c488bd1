"""`linucb score` from Parquet to Parquet, beside `choose_many` and the baseline."""

import json
import sys
from statistics import median

import polars as pl

from benchmarks.files import write_events
from benchmarks.measure import BASELINE, LINUCB, QUICK, baseline, heading, row, run
from benchmarks.work import BULK, LEARNED_FIRST, Ridge, bulk_rates, make
from linucb import Bandit

FEW, MANY = 500_000, 1_500_000 if QUICK else 3_000_000
TURNS = 1 if QUICK else 2


def main(folder):
    """The marginal rate is that of the rows which the larger run has more, so it leaves out start-up."""
    work, bandit, model = make(LEARNED_FIRST), Bandit(32), folder / "model.avro"
    bandit.learn_many(*work[:3])
    bandit.save(model)
    expected = Ridge().add(work).scores(make(FEW).contexts).argmax(1)
    for count in (FEW, MANY):
        write_events(folder / str(count), "parquet", count, change=lambda frame, _: frame.select("context"))

    def seconds(count, source):
        output = folder / "decisions.parquet"
        done = run(
            *LINUCB,
            "score",
            folder / str(count),
            "--model",
            model,
            "--output",
            output,
            "--alpha",
            1,
            cwd=source,
        )
        chosen = pl.read_parquet(output, columns=["arm"])["arm"].cast(int)
        assert len(chosen) == count and (chosen[:FEW].to_numpy() == expected).all()
        return done.seconds

    library = median(json.loads(run(sys.executable, "-m", "benchmarks.score", model).out))
    heading(
        "score, Parquet to Parquet",
        "version",
        f"{MANY:,} rows",
        "marginal rate",
        f"of choose_many's {library:,.0f}/s",
    )
    for name, source in (("now", None), (BASELINE, baseline(folder))):
        seconds(FEW, source)  # which fills Numba's cache
        few, many = (min(seconds(count, source) for _ in range(TURNS)) for count in (FEW, MANY))
        rate = (MANY - FEW) / (many - few)
        row(name, f"{many:.1f} s", f"{rate:,.0f}/s", f"{rate / library:.2f}")


if __name__ == "__main__":
    bandit, contexts = Bandit.load(sys.argv[1]), make(BULK).contexts
    bandit.warm_up()
    print(json.dumps(bulk_rates(lambda: bandit.choose_many(contexts))))
