"""The limits of memory and of float64."""

MAX_FEATURES = 2048
MAX_RECORD_BYTES = 16 * 2**20
MAX_COLUMNS = 20_000
MAX_ARMS = 100_000
MAX_SLOTS = 100
MAX_NAME = 256  # characters of an arm or an id, which a model or a join keeps for long
# Numbers are squared, weighted and summed; below this none of that overflows.
MAX_MAGNITUDE = 1e50
# Scores this close, relative to max(1, |best|), are tied, so that rounding never decides.
TIE = 1e-9
