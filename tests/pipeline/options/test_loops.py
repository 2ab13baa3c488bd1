"""The file of `linucb serve --config`."""

import pytest

from linucb.errors import UsageError
from pipeline.options import parse, typed
from pipeline.options.loops import server_of

A = '[loops.a]\nmodel = "a.avro"\ndata = "a"\n'


def read(folder, text, *words):
    (folder / "loops.toml").write_text(text)
    return server_of(typed(parse(["serve", "--config", str(folder / "loops.toml"), *words])))


def test_a_table_gives_the_options_of_a_command_line_with_paths_from_its_folder(tmp_path):
    more = 'reward-wait = "1h"\ntop_k = 2\nfeatures = ["x", "y"]\nintercept = true\nhashed = {city = 8}\n'
    more += 'feature_range = {x = [0, 9]}\ncatalogue = "/items.csv"\nepsilon = 0.1'
    words = f"serve --model {tmp_path}/a.avro --data {tmp_path}/a --reward-wait 1h --top-k 2 --features x,y"
    words += " --intercept --hashed city:8 --feature-range x=0,9 --catalogue /items.csv --epsilon 0.1"
    assert read(tmp_path, A + more).loops["a"] == typed(parse(words.split()))


def test_the_command_line_overrides_the_servers_own_keys(tmp_path):
    server = read(tmp_path, "port = 9000\nworkers = 4\n" + A, "--workers", "1")
    assert (server.host, server.port, server.workers) == ("127.0.0.1", 9000, 1)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", r"no \[loops.NAME\] table"),
        ("[loops.a", "is not TOML"),
        ("[loops]\na = 1", "loops.a.*must be a table"),
        ("alpha = 1\n" + A, "'alpha' is not host"),
        ("port = 70000\n" + A, "port must be a port"),
        (A + "alpa = 1", "loops.a.*no option 'alpa'"),
        (A + "epsilon = 2", "loops.a.*epsilon must be"),
        (A + "port = 1", "loops.a.*port is an option of the whole server"),
        (A + "top-k = 1\ntop_k = 2", "loops.a.*top_k is given twice"),
        ('[loops.a]\ndata = "a"', "loops.a.*model is required"),
        ('[loops."../a"]', "cannot name a loop"),
        (A + '[loops.b]\nmodel = "b/../a.avro"\ndata = "b"', "loops.b.*model overlaps the model of a"),
        (A + '[loops.b]\nmodel = "b.avro"\ndata = "a/rewards"', "loops.b.*data overlaps the data of a"),
    ],
)
def test_a_wrong_file_names_the_loop_and_the_key(tmp_path, text, cause):
    with pytest.raises(UsageError, match=cause):
        read(tmp_path, text)


def test_a_loops_option_on_the_command_line_is_refused(tmp_path):
    with pytest.raises(UsageError, match="--alpha is a loop's option"):
        read(tmp_path, A, "--alpha", "auto")
