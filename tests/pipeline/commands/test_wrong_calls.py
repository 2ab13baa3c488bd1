"""A wrong call exits 2 with one plain message, and changes no file."""

import pytest

from tests.pipeline.batch_folder import assert_refused, enter

TRAIN = "train e.jsonl --model m.avro"
TABLE = "train t.csv --model m.avro"
SCORE = "score e.jsonl --model m.avro --output d.csv"


@pytest.mark.parametrize(
    "line, said",
    [
        ("", "name a command"),
        ("trian", "invalid choice"),
        ("train e.jsonl", "--model"),
        ("train nothing.csv --model m.avro", "no file matches nothing.csv"),
        ("train t.xlsx --model m.avro", "extension must be"),
        ("train s4://bucket/e.csv --model m.avro", "in a store at s3:// or gs://"),
        ("train e.jsonl --model e.jsonl", "is not a model, and would be overwritten"),
        ("train e.jsonl --model .", "is a folder"),
        ("train e.jsonl --model /dev/null", "device"),
        (f"{TRAIN} --rigde 2", "did you mean --ridge?"),
        (f"{TRAIN} --ridge 0", "above 0"),
        (f"{TRAIN} --half_life soon", "duration"),
        (f"{TRAIN} --max-rejected 5", "from 0 to 1"),
        (f"{TRAIN} --since yesterday", "--since and --until take a time"),
        (f"{TRAIN} --since 2024-02-01 --until 2024-01-01", "earlier than --until"),
        (f"{TRAIN} --encoding klingon", "no text encoding"),
        (f"{TRAIN} --delimiter ;;", "one ASCII character"),
        (f"{TRAIN} --resume none.avro", "no model at"),
        (f"{TRAIN} --resume m.avro --half-life 2d", "cannot resume"),
        (f"{TRAIN} --resume m.avro --intercept", "cannot resume"),
        (f"{TRAIN} --output d.csv", "--output needs --requests"),
        (f"{TRAIN} --requests e.jsonl", "--requests needs --output"),
        (f"{TRAIN} --requests e.jsonl --output m.avro", "would be overwritten"),
        (f"{TRAIN} --reward-wait 1h", "--reward-wait needs --rewards"),
        (f"{TRAIN} --rejected e.jsonl", "also an input"),
        (f"{TRAIN} --weight-column w", "no column 'w'"),
        (f"{TRAIN} --streaming", "linucb stream"),
        (f"{TRAIN} --runner Nobody", "--runner Nobody"),
        (f"{TRAIN} --direct_num_workers many", "direct_num_workers"),
        (TABLE, "--arm-column"),
        (f"{TABLE} --features age", "--arm-column"),
        (f"{TABLE} --arm-column item --features x*", "no column 'x*'"),
        (f"{TABLE} --arm-column item --features reward", "holds the reward"),
        (f"{TABLE} --arm-column item --features age --categorical age", "only one of"),
        (f"{TABLE} --arm-column item --hashed age", "COLUMN:BUCKETS"),
        (f"{TABLE} --arm-column item --features age --dedup", "--id-column"),
        (f"{TABLE} --arm-column item --features age --half-life 1d", "--time-column"),
        ("score e.jsonl --model none.avro --output new/d.csv", "no model at"),
        ("score e.jsonl --model m.avro --output d.xlsx", "format to write"),
        ("score e.jsonl --model m.avro --output e.jsonl", "also an input"),
        ("score e.jsonl --model m.avro --output m.avro", "would be overwritten"),
        ("score t.csv --model m.avro --output d.csv", "no column 'context'"),
        (f"{SCORE} --shards 10001", "10,000"),
        (f"{SCORE} --alpha -1", "0 or more"),
        (f"{SCORE} --alpha theory", "--horizon"),
        (f"{SCORE} --policy random --alpha 2", "no effect"),
        (f"{SCORE} --arm-features t.csv", "trained without --arm-features"),
        ("inspect none.avro", "no model at"),
        ("inspect m.avro --runner x", "unknown option"),
    ],
)
def test_a_wrong_call(tmp_path, monkeypatch, line, said):
    enter(tmp_path, monkeypatch)
    for name in ("t.csv", "t.xlsx"):
        (tmp_path / name).write_text("item,reward,age\na,1,2\n")
    assert_refused(line, 2, said)
