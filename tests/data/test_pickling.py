"""Launchers that spawn their ranks pickle the data, and each rank should map the same index."""

import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.data import (
    contents,
    dataset,
    llava_record,
    processor,
    records,
    write_jsonl,
    write_llava,
)

import vlmpack


def every_kind_of_dataset(folder):
    pq.write_table(pa.Table.from_pylist(records(6, seed=1)), folder / "a.parquet")
    files = vlmpack.load(write_llava(folder, 6), processor())
    with pytest.warns(vlmpack.VlmpackWarning, match="Left out 1 of 7"):
        with_bad = vlmpack.load([{}, *records(6)], processor(), on_error="skip")
    return [
        files,
        with_bad,
        vlmpack.load(folder / "a.parquet", processor()),
        vlmpack.load(datasets.Dataset.from_list(records(6)), processor()),
        vlmpack.mix({"files": files, "list": dataset(6)}, {"files": 1, "list": 2}),
        *dataset(12).split(eval_size=3),
    ]


def test_a_used_dataset_is_the_same_in_a_spawned_process(tmp_path):
    found = every_kind_of_dataset(tmp_path)
    expected = [contents(data) for data in found]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert list(pool.map(contents, found)) == expected


def test_a_cached_index_is_mapped_again_and_not_copied(tmp_path):
    def used(count):
        lines = [llava_record(f"Question {number}?") for number in range(count)]
        data = vlmpack.load(write_jsonl(tmp_path / f"{count}.jsonl", lines), processor())
        data.sample(0), data.sizes(), data.fingerprint
        return data

    small, large = used(10), used(3000)
    growth = len(pickle.dumps(large)) - len(pickle.dumps(small))
    assert growth < large.ids.array.nbytes + 1000
    allocated = pa.total_allocated_bytes()
    tokens = pickle.loads(pickle.dumps(large)).index.tokens
    assert tokens.tolist() == large.index.tokens.tolist()
    assert not tokens.flags.owndata
    assert pa.total_allocated_bytes() <= allocated
