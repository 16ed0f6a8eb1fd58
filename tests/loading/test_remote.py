import io
import json
from functools import cache
from itertools import islice

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.data import ids_in, image_bytes, processor
from support.processes import own_threads
from support.s3 import s3, s3_server  # noqa: F401

import vlmpack
from vlmpack.index import Measurer
from vlmpack.sources.containers import file_shard
from vlmpack.sources.storage.handles import Pool

SHARDS, EACH = 16, 8


@cache
def shard_bytes(number, answer="red"):
    """Large enough that reading the last 64 KB twice, as Parquet readers do, counts little."""
    rows = [
        {
            "images": [{"bytes": image_bytes(number * EACH + n, (320, 200)), "path": None}],
            "texts": [{"user": f"{number} {n}?", "assistant": f"{answer} " * (1 + 5 * n)}],
        }
        for n in range(EACH)
    ]
    file = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), file)
    return file.getvalue()


@pytest.fixture
def cluster(s3, tmp_path, monkeypatch):  # noqa: F811
    """Shards and an index on S3. `node(name)` moves to a machine with a disk of its own."""

    class Cluster:
        store = s3
        size = 0

        def node(self, name, **options):
            monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / str(name)))
            monkeypatch.setattr(file_shard, "_handles", Pool())
            return vlmpack.load(s3.url("data/*.parquet"), processor(), **options)

    for number in range(SHARDS):
        s3.put(f"data/{number:02}.parquet", content := shard_bytes(number))
        Cluster.size += len(content)
    monkeypatch.setenv("VLMPACK_CACHE", s3.url("cache"))
    Cluster().node("indexer")
    monkeypatch.setattr(Measurer, "lines", lambda *_: pytest.fail("measured a second time"))
    return Cluster()


def loader_for(data, rank=0, world_size=1, state=None, **more):
    loader = vlmpack.Loader(data, 512, rank=rank, world_size=world_size, strategy="ffd", **more)
    if state is not None:
        loader.load_state_dict(json.loads(json.dumps(state)))
    return loader


@pytest.mark.parametrize("small_disk", [False, True])
def test_an_epoch_over_all_nodes_fetches_the_data_about_once(cluster, tmp_path, small_disk):
    limit = 0.55 * cluster.size if small_disk else 1e9
    nodes, fetched, ranks = 1 if small_disk else 3, 0, []
    for node in range(nodes):
        data = cluster.node(node, shard_cache_gb=limit / 1e9)
        before = cluster.store.bytes_sent
        loaders = [loader_for(data, 2 * node + n, 2 * nodes, ranks_per_node=2) for n in (0, 1)]
        ranks += zip(*zip(*loaders, strict=True), strict=True)  # in step, as in training
        fetched += cluster.store.bytes_sent - before
        assert sum(f.stat().st_size for f in (tmp_path / str(node)).rglob("*.copy")) <= limit
    assert {len(batches) for batches in ranks} == {len(loaders[0])}
    assert sorted(ids_in(b for batches in ranks for b in batches)) == list(range(SHARDS * EACH))
    assert fetched <= 1.2 * cluster.size


def test_a_local_plan_resumes_exactly_and_is_planned_again_on_another_world_size(cluster):
    data = cluster.node("a")
    loaders = [loader_for(data, rank, 2) for rank in range(2)]
    whole = ids_in(loader_for(data, 1, 2))
    seen = [ids_in(islice(loader, 5)) for loader in loaders]
    state = loaders[0].state_dict()
    assert seen[1] + ids_in(loader_for(data, 1, 2, state)) == whole
    for world_size in (1, 3):
        rest = [list(loader_for(data, rank, world_size, state)) for rank in range(world_size)]
        assert len({len(batches) for batches in rest}) == 1
        everything = seen[0] + seen[1] + ids_in(b for batches in rest for b in batches)
        assert sorted(everything) == list(data.ids)


def test_an_epoch_survives_drops_throttling_and_short_reads(cluster):
    loader = loader_for(cluster.node("a"), shard_window=2)
    for fault in ("drop", "throttle", "short", "cut"):
        cluster.store.fail(fault)
    assert sorted(ids_in(loader)) == list(range(SHARDS * EACH))
    assert not cluster.store.faults_left


def test_a_shard_that_changes_mid_run_stops_the_job_even_when_skipping(cluster):
    loader = loader_for(cluster.node("a"), shard_window=2, shuffle=False, on_error="skip")
    with pytest.raises(vlmpack.DataError, match=r"15\.parquet changed"):
        for batch in loader:
            if batch.index == 0:
                cluster.store.put("data/15.parquet", shard_bytes(15, "blue"))
    assert not own_threads()


def test_a_mixture_s_repeats_are_whole_under_a_local_plan(cluster):
    data = vlmpack.mix([cluster.node("a")], repeats=[2])
    ids = ids_in(loader_for(data, shard_window=4, num_workers=0))
    assert sorted(ids) == sorted([*data.ids, *data.ids])
