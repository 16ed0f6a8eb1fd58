"""`plan` and `report` say what sharing saves, and describe the plan that a loader follows."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import sharing
from support.data import ids_in

import vlmpack


@pytest.fixture
def path(tmp_path):
    pq.write_table(pa.Table.from_pylist(sharing.questions(10)), tmp_path / "questions.parquet")
    return tmp_path / "questions.parquet"


def test_plan_gives_the_saving_whether_or_not_sharing_is_on(command_line, path, tiny_model):
    command = ["plan", path, "--processor", tiny_model, "--max-tokens", 400]
    off, on, pairs = (
        json.loads(command_line(*command, "--json", *flags)[1])
        for flags in ([], ["--share-prefix"], ["--max-group-size", 2])
    )
    assert off["sharing"] | {"is_on": True} == on["sharing"]
    assert on["tokens"] == on["sharing"]["tokens_shared"] < pairs["tokens"] < off["tokens"]
    assert (on["samples"], pairs["sharing"]["largest_group"]) == (off["samples"], 2)
    assert "share_prefix would save" in command_line(*command)[1]

    out = path.with_name("plan.parquet")
    command_line(*command, "--share-prefix", "--out", out)
    loader = vlmpack.Loader(vlmpack.load(path, tiny_model), 400, share_prefix=True)
    planned = {line["sample"]: line["step"] for line in pq.read_table(out).to_pylist()}
    assert planned == {i: batch.step for batch in loader for i in ids_in([batch])}


def test_the_report_compares_with_unshared_padding(report, path, tiny_model):
    flags = [path, "--processor", tiny_model, "--max-tokens", 400]
    off, page = report(*flags)
    assert "share_prefix would save" in page.read_text()
    on, page = report(*flags, "--share-prefix")
    assert "share_prefix saves" in page.read_text()
    assert "share_prefix=True" in on["code"]
    assert "model=model" in on["code"]
    pad_off, pad_on = (
        next(each for each in figures["strategies"] if each["strategy"] == "pad")
        for figures in (off, on)
    )
    assert pad_on | {"gap": 0} == pad_off | {"gap": 0}


def test_a_table_of_sizes_cannot_be_shared(command_line, tmp_path):
    (tmp_path / "sizes.csv").write_text("tokens\n5\n")
    status, _, error = command_line(
        "plan", "--sizes", tmp_path / "sizes.csv", "--max-tokens", 9, "--share-prefix"
    )
    assert (status, "sizes alone" in error) == (2, True)
