import json
from functools import partial

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from support.data import (
    ids_in,
    image_bytes,
    llava_record,
    model,
    processor,
    records,
    write_jsonl,
    write_llava,
)
from support.processes import own_threads
from support.s3 import s3, s3_server  # noqa: F401
from torch.testing._internal.distributed.fake_pg import FakeStore

import vlmpack
from vlmpack import BadRecordError, DataError, ResumeError, SettingsError, VlmpackWarning
from vlmpack.index import Measurer
from vlmpack.loading.stream import row_groups, window_packer
from vlmpack.sources.containers.columnar import ParquetShard
from vlmpack.sources.media import images

RECORDS = records(60)


def stream(source, **settings):
    return vlmpack.stream(source, processor(), **{"max_tokens": 512, "window": 16} | settings)


def each_rank(source, world_size, **settings):
    return [
        list(stream(source, rank=rank, world_size=world_size, **settings))
        for rank in range(world_size)
    ]


def write_parquet(folder, counts):
    start = 0
    schema = pa.Table.from_pylist(RECORDS).schema
    for number, count in enumerate(counts):
        table = pa.Table.from_pylist(RECORDS[start : start + count], schema)
        pq.write_table(table, folder / f"{number:02}.parquet")
        start += count
    return str(folder / "*.parquet")


def summary(batch):
    facts = batch.epoch, batch.step, batch.index, batch.ends_step, batch.num_label_tokens
    return batch.sample_ids, batch["input_ids"].tolist(), facts


@pytest.fixture
def decoded(monkeypatch):
    seen, decode = [], images.decode_image
    monkeypatch.setattr(
        images, "decode_image", lambda image, how: seen.append(image) or decode(image, how)
    )
    return seen


@pytest.fixture
def measured(monkeypatch):
    monkeypatch.setattr("vlmpack.loading.stream.deciding._MEASURED_ANYWAY", 0)
    found, lines = [], Measurer.lines
    monkeypatch.setattr(
        Measurer, "lines", lambda self, group: found.extend(group) or lines(self, group)
    )
    return found


class TestBatches:
    @pytest.mark.parametrize("kind", ["list", "generator", "function", "dataset", "hub", "shards"])
    def test_every_sample_comes_once_with_the_id_and_tokens_that_load_gives(self, kind, tmp_path):
        source = {
            "list": lambda: RECORDS,
            "generator": lambda: iter(RECORDS),
            "function": lambda: partial(iter, RECORDS),
            "dataset": lambda: datasets.Dataset.from_list(RECORDS),
            "hub": lambda: datasets.Dataset.from_list(RECORDS).to_iterable_dataset(),
            "shards": lambda: write_parquet(tmp_path, [10, 0, 45, 5]),
        }[kind]()
        batches, data = list(stream(source)), vlmpack.load(RECORDS, processor())
        assert sorted(ids_in(batches)) == list(range(60))
        for batch in batches:
            alone = [data.sample(sample) for sample in batch.sample_ids[0]]
            for name in ("input_ids", "labels", "position_ids"):
                joined = torch.cat([sample[name][0] for sample in alone])
                assert torch.equal(batch[name][0, : len(joined)], joined)

    def test_a_packed_sample_gets_the_logits_that_it_gets_alone(self):
        network, data = model().eval(), vlmpack.load(RECORDS, processor())
        batch = max(stream(RECORDS), key=lambda batch: len(batch.sample_ids[0]))
        with torch.no_grad():
            packed = network(**batch).logits[0]
            alone = torch.cat([network(**data.sample(i)).logits[0] for i in batch.sample_ids[0]])
        assert len(batch.sample_ids[0]) > 2
        torch.testing.assert_close(packed[: len(alone)], alone, atol=1e-3, rtol=0)

    @pytest.mark.parametrize("strategy", ["pad", "pad-max", "greedy", "ffd", "balanced", "optimal"])
    def test_every_strategy_keeps_the_budgets(self, strategy):
        batches = list(stream(RECORDS, strategy=strategy, max_images=10, batch_size=2))
        assert sorted(ids_in(batches)) == list(range(60))
        images = vlmpack.load(RECORDS, processor()).index.images
        assert max(images[row].sum() for batch in batches for row in batch.sample_ids) <= 10
        assert max(batch["input_ids"].shape[1] for batch in batches) <= 512

    def test_the_order_follows_the_seed_and_epoch_but_not_the_workers(self, tmp_path):
        source = write_parquet(tmp_path, [60])

        def order(epoch=0, **settings):
            batches = stream(source, **settings)
            batches.set_epoch(epoch)
            return ids_in(batches)

        assert order() == order(num_workers=0) == order(num_workers=3)
        assert len({tuple(order()), tuple(order(seed=1)), tuple(order(epoch=1))}) == 3
        assert order(shuffle=False, strategy="greedy") == list(range(60))

    def test_there_is_no_len_but_there_are_stats(self):
        batches = stream(RECORDS)
        with pytest.raises(TypeError):
            len(batches)
        count = len(list(batches))
        stats = batches.stats()
        assert (stats.batches, stats.samples) == (count, 60)
        assert {"read and measure", "pack", "read and decode"} <= set(stats.stage_seconds)

    def test_ids_of_uncounted_shards_are_stable_and_name_their_record(self, tmp_path):
        paths = [write_llava(tmp_path, 5, name=f"{n}.jsonl", first=5 * n) for n in range(3)]
        batches = stream(paths)
        ids = sorted(ids_in(batches))
        assert ids == sorted(ids_in(b for rank in each_rank(paths, 2, seed=5) for b in rank))
        assert [batches.place(i) for i in ids] == [
            f"{path}, line {line}" for path in paths for line in range(1, 6)
        ]
        with pytest.raises(SettingsError, match="no sample 5"):
            batches.place(5)

    def test_shards_stream_from_s3_through_faults(self, s3, tmp_path):  # noqa: F811
        write_parquet(tmp_path, [25, 35])
        urls = [s3.put(path.name, path.read_bytes()) for path in sorted(tmp_path.iterdir())]
        batches = stream(urls, storage_options=s3.options)
        s3.fail("drop", times=1)
        assert sorted(ids_in(batches)) == list(range(60))
        assert batches.place(26) == f"{urls[1]}, row 1"

    def test_long_conversations_are_divided_as_load_divides_them(self):
        turns = [{"user": f"Turn {n}?", "assistant": "red green blue " * 9} for n in range(9)]
        source = [{"images": [], "texts": turns}, *records(3, images=[0])]
        settings = {"overlong": "divide", "max_tokens": 128}
        with pytest.warns(VlmpackWarning):
            data = vlmpack.load(source, processor(), dummy_room=False, **settings)
        batches = stream(source, dummy_image=False, **settings)
        with pytest.warns(VlmpackWarning, match="Shortened 1"):
            found = list(batches)
        lengths = [length for batch in found for length in batch.sample_lengths[0]]
        assert sorted(lengths) == sorted(data.index.tokens)
        assert len(set(ids_in(found))) == len(lengths) > 4
        assert batches.place(max(ids_in(found))) == "list, record 0"
        assert [note.id for note in batches.shortened] == [0]

    @pytest.mark.parametrize(
        ("source", "settings", "message"),
        [
            (RECORDS, {"window": 0}, "window"),
            (RECORDS, {"max_image": 3}, "Did you mean 'max_images'"),
            (RECORDS, {"side": "eval"}, "needs eval_fraction"),
            (RECORDS, {"eval_fraction": 10}, "eval_fraction"),
            (RECORDS, {"eval_size": 10}, "vlmpack.load"),
            (RECORDS, {"samples_per_step": 10}, "Set grad_accum"),
            (RECORDS, {"max_bad_fraction": 2}, "max_bad_fraction"),
            (RECORDS[0], {}, "Cannot stream a dict"),
            (7, {}, "Cannot stream a"),
        ],
    )
    def test_mistakes_are_refused_at_once(self, source, settings, message):
        with pytest.raises(SettingsError, match=message):
            stream(source, **settings)

    @pytest.mark.filterwarnings("ignore::vlmpack.VlmpackWarning")
    def test_no_dummy_image_is_added_where_no_image_is_allowed(self):
        batches = list(stream(RECORDS, max_images=0, overlong="skip"))
        assert sorted(ids_in(batches)) == [n for n, r in enumerate(RECORDS) if not r["images"]]
        assert not any("pixel_values" in batch for batch in batches)

    def test_a_stream_made_before_the_process_group_is_refused_unless_told_its_rank(self):
        early, alone = stream(RECORDS), stream(RECORDS, world_size=1)
        torch.distributed.init_process_group("fake", rank=1, world_size=2, store=FakeStore())
        try:
            with pytest.raises(SettingsError, match="now rank 1 of 2"):
                iter(early)
            assert sorted(ids_in(alone)) == list(range(60))
        finally:
            torch.distributed.destroy_process_group()


class TestRanksPlayedInTurn:
    @pytest.mark.parametrize("counts", [[60], [2, 50, 8], [15] * 4, [2]])
    def test_steps_are_equal_and_whole_and_label_counts_exact(self, counts, tmp_path):
        ranks = each_rank(write_parquet(tmp_path, counts), 3, grad_accum=2, batch_size=2)
        assert len({len(batches) for batches in ranks}) == 1
        assert ranks[0][-1].ends_step
        assert sorted(ids_in(b for rank in ranks for b in rank)) == list(range(sum(counts)))
        for step in range(len(ranks[0]) // 2):
            batches = [batch for rank in ranks for batch in rank if batch.step == step]
            labels = sum(int((batch["labels"] != -100).sum()) for batch in batches)
            assert [batch.num_label_tokens for batch in batches] == [labels] * 6

    def test_a_filler_has_no_loss_and_runs_the_vision_tower(self):
        (filler,) = [rank[0] for rank in each_rank(RECORDS[:1], 2) if not ids_in(rank)]
        network = model()
        loss = network(**filler).loss
        loss.backward()
        assert loss == 0
        assert all(p.grad is not None for p in network.model.vision_model.parameters())

    def test_uneven_shards_need_no_fillers(self, tmp_path):
        ranks = each_rank(write_parquet(tmp_path, [2, 50, 8]), 3)
        assert all(batch.sample_ids[0] for rank in ranks for batch in rank)

    def test_a_generator_serves_too_and_only_own_images_are_decoded(self, decoded):
        ranks = []
        for rank in range(3):
            decoded.clear()
            ranks.append(list(stream(iter(RECORDS), rank=rank, world_size=3)))
            assert len(decoded) == sum(len(RECORDS[i]["images"]) for i in ids_in(ranks[-1]))
        assert len({len(batches) for batches in ranks}) == 1
        assert sorted(ids_in(b for rank in ranks for b in rank)) == list(range(60))

    def test_a_source_whose_order_changes_between_readings_is_refused(self):
        orders = iter([RECORDS, [RECORDS[0], *RECORDS[:0:-1]]])
        with pytest.raises(SettingsError, match="same record"):
            list(stream(lambda: next(orders), rank=0, world_size=2))


class TestRowGroups:
    @pytest.fixture
    def path(self, tmp_path, monkeypatch):
        monkeypatch.setattr(row_groups, "_LEAST_ROWS", 4)
        monkeypatch.setattr(row_groups, "_ENOUGH_FOR_A_RANK", 2)
        lines = [{"question": f"Is it {n}?", "answer": "red " * (n + 1)} for n in range(60)]
        lines[41]["answer"] = None
        pq.write_table(pa.Table.from_pylist(lines), tmp_path / "a.parquet", row_group_size=3)
        return tmp_path / "a.parquet"

    pytestmark = pytest.mark.filterwarnings("ignore::vlmpack.VlmpackWarning")

    @pytest.mark.parametrize("world_size", [1, 3])
    def test_ids_and_places_are_those_of_the_whole_file(self, path, world_size):
        data = vlmpack.load(path, processor(), on_error="skip")
        streams = [
            stream(path, on_error="skip", rank=r, world_size=world_size) for r in range(world_size)
        ]
        found = [
            pair
            for batches in streams
            for batch in batches
            for pair in zip(batch.sample_ids[0], batch.sample_lengths[0], strict=True)
        ]
        assert sorted(found) == [(i, data.index.tokens[i]) for i in data.ids]
        (note,) = [note for batches in streams for note in batches.skipped]
        assert note.id == 41 and note.reason.startswith(f"{path}, row 41:")
        assert streams[0].place(41) == f"{path}, row 41"

    def test_a_window_holds_distant_parts_of_a_file_unless_order_is_asked_for(self, path):
        first = ids_in(stream(path, on_error="skip", window=8, strategy="pad"))[:8]
        assert len({sample // 6 for sample in first}) == 4
        in_order = ids_in(stream(path, on_error="skip", shuffle=False, strategy="greedy"))
        assert in_order == [n for n in range(60) if n != 41]

    def test_resuming_is_exact_at_every_batch(self, path, monkeypatch):
        monkeypatch.setattr(window_packer, "WINDOWS_BETWEEN_FLUSHES", 2)
        batches = stream(path, on_error="skip", window=5, rank=1, world_size=2)
        expected, states = zip(*((summary(b), batches.state_dict()) for b in batches), strict=True)
        for done, state in enumerate(states, 1):
            batches.load_state_dict(state)
            assert tuple(map(summary, batches)) == expected[done:]

    def test_the_limit_on_unpacked_bytes_holds_for_every_span(self, path):
        table = pa.table({"question": ["Why?"] * 60, "answer": ["red " * 9000] * 60})
        pq.write_table(table, path, row_group_size=6, compression="zstd")
        with pytest.raises(DataError, match="max_unpacked_bytes"):
            next(iter(stream(path, on_error="skip", max_unpacked_bytes=100_000)))


class TestStreamingDatasets:
    @pytest.mark.parametrize(
        "change",
        [
            lambda data: data,
            lambda data: data.shuffle(seed=1, buffer_size=7),
            lambda data: data.map(lambda record: record).filter(lambda record: True),
            lambda data: data.skip(20).take(21),
        ],
    )
    def test_ranks_together_get_what_iterating_the_set_gives(self, change, measured):
        data = change(datasets.Dataset.from_list(RECORDS).to_iterable_dataset(num_shards=4))
        ids = ids_in(stream(data))
        questions = sorted(sample.turns[0].text for _, sample in measured)
        assert questions == sorted(record["texts"][0]["user"] for record in data)
        assert sorted(ids_in(b for rank in each_rank(data, 2) for b in rank)) == sorted(set(ids))

    def test_a_shuffled_set_is_still_read_shard_by_shard(self):
        data = datasets.Dataset.from_list(RECORDS).to_iterable_dataset(4).shuffle(seed=1)
        assert {sample >> 32 for sample in ids_in(stream(data))} == {0, 1, 2, 3}

    def test_a_hub_name_is_streamed_and_not_downloaded(self, monkeypatch):
        def load_dataset(name, subset, *, split, streaming):
            assert (name, subset, streaming) == ("maker/charts", "bars", True)
            train = datasets.Dataset.from_list(RECORDS).to_iterable_dataset()
            return datasets.IterableDatasetDict(train=train)

        monkeypatch.setattr(datasets, "load_dataset", load_dataset)
        assert sorted(ids_in(stream("maker/charts", subset="bars"))) == list(range(60))

    def test_images_stay_encoded_and_the_users_set_is_unchanged(self, decoded):
        data = datasets.Dataset.from_list(RECORDS[:8])
        data = data.cast_column("images", datasets.List(datasets.Image())).to_iterable_dataset(2)
        batches = stream(data)
        assert batches.place(max(ids_in(batches))) == "the dataset, shard 1, record 3"
        assert {image.data is None for image in decoded} == {False}
        assert data.features["images"].feature.decode

    def test_sets_that_were_shuffled_differently_are_told_apart(self):
        data = datasets.Dataset.from_list(RECORDS).to_iterable_dataset(num_shards=3)
        one, other = (stream(data.shuffle(seed=seed)) for seed in (1, 2))
        with pytest.raises(ResumeError, match="data"):
            one.load_state_dict(other.state_dict())

    def test_a_set_that_is_divided_between_ranks_already_is_refused(self):
        from datasets.distributed import split_dataset_by_node

        data = datasets.Dataset.from_list(RECORDS).to_iterable_dataset(num_shards=4)
        with pytest.raises(SettingsError, match="already divided"):
            stream(split_dataset_by_node(data, 0, 2))


class TestSplit:
    @pytest.mark.parametrize(("images", "unique"), [((0, 1), False), ((0, 1, 2, 3), True)])
    def test_the_sides_are_those_of_an_indexed_split(self, images, unique):
        source = records(50, images=images) + records(10, images=images)
        indexed = vlmpack.load(source, processor()).split(0.3, seed=4)
        settings = {"eval_fraction": 0.3, "split_seed": 4, "unique_images": unique, "seed": 9}
        for side, data in zip(("train", "eval"), indexed, strict=True):
            assert sorted(ids_in(stream(source, side=side, **settings))) == list(data.ids)


class TestLeftOut:
    @pytest.fixture
    def faulty(self, tmp_path):
        whole = image_bytes(1, (64, 64), "JPEG")
        (tmp_path / "cut.jpg").write_bytes(whole[: len(whole) // 2])
        lines = [llava_record(f"Question {n}?") for n in range(12)]
        lines[3] = llava_record("<image>", image="absent.jpg")
        lines[5] = llava_record("Long?", "red " * 600)
        lines[8] = llava_record("<image>", image="cut.jpg")
        return write_jsonl(tmp_path / "train.jsonl", lines)

    def test_each_is_warned_of_and_listed_once_with_its_place(self, faulty):
        batches = stream(faulty, on_error="skip", overlong="skip")
        with pytest.warns(VlmpackWarning, match="Left out"):
            ids = ids_in(batches)
        assert sorted(ids_in(batches)) == sorted(ids) == sorted({*range(12)} - {3, 5, 8})
        assert [note.id for note in batches.skipped] == [3, 5, 8]
        assert all(f"train.jsonl, line {n.id + 1}" in n.reason for n in batches.skipped)
        assert batches.skipped_counts["over budget"] == 1

    @pytest.mark.filterwarnings("ignore::vlmpack.VlmpackWarning")
    def test_each_is_listed_by_one_rank(self, faulty):
        streams = [
            stream(faulty, rank=rank, world_size=2, on_error="skip", overlong="skip")
            for rank in range(2)
        ]
        seen = [i for each in streams for i in ids_in(each)]
        assert sorted(seen + [n.id for each in streams for n in each.skipped]) == list(range(12))

    def test_on_error_raise_names_the_record(self, faulty):
        with pytest.raises(BadRecordError, match="line 4"):
            list(stream(faulty, on_error="raise"))

    def test_too_many_bad_records_are_an_error_even_if_the_source_never_ends(self, faulty):
        with pytest.raises(DataError, match="1 of 12"):
            list(stream(faulty, max_bad_fraction=0.01))
        with pytest.raises(DataError, match="unknown layout"):
            list(stream(iter(lambda: {"what": "ever"}, None), window=64))

    def test_a_source_with_nothing_to_give_is_an_error(self):
        with pytest.raises(DataError, match="no records"):
            list(stream(iter([])))
        with pytest.raises(SettingsError, match="raise max_tokens"):
            list(stream(RECORDS, max_tokens=8))

    def test_a_second_pass_over_a_generator_is_refused(self):
        batches = stream(iter(RECORDS))
        list(batches)
        with pytest.raises(SettingsError, match="only once"):
            list(batches)


class TestResume:
    @pytest.mark.parametrize("kind", ["shards", "generator", "list"])
    def test_rank_zeros_state_resumes_another_rank_exactly_at_every_batch(
        self, kind, tmp_path, decoded, monkeypatch
    ):
        monkeypatch.setattr(window_packer, "WINDOWS_BETWEEN_FLUSHES", 2)
        shards = write_parquet(tmp_path, [3, 20, 4, 6, 2, 2, 3])

        def of(rank):
            source = {"shards": shards, "generator": iter(RECORDS[:40]), "list": RECORDS[:40]}[kind]
            batches = stream(source, rank=rank, world_size=2, grad_accum=2, window=5)
            batches.set_epoch(3)
            return batches

        first = of(0)
        states = [first.state_dict(), *(first.state_dict() for _ in first)]
        expected = list(map(summary, of(1)))
        assert len({str(state["marks"]) for state in states}) > 2
        for done, state in enumerate(states):
            decoded.clear()
            resumed = of(1)
            resumed.load_state_dict(json.loads(json.dumps(state)))
            rest = list(resumed)
            assert list(map(summary, rest)) == expected[done:]
            assert len(decoded) == sum(len(RECORDS[i]["images"]) for i in ids_in(rest))
            assert resumed.state_dict() == states[-1]
        assert max(len(json.dumps(state)) for state in states) < 1000

    def test_resuming_late_opens_no_finished_shard_and_measures_little(
        self, tmp_path, measured, monkeypatch
    ):
        monkeypatch.setattr(window_packer, "WINDOWS_BETWEEN_FLUSHES", 2)
        source = write_parquet(tmp_path, [5] * 12)
        batches = stream(source, window=4)
        states = [batches.state_dict() for _ in batches]
        opened, scan = [], ParquetShard.scan_row_groups
        monkeypatch.setattr(
            ParquetShard, "scan_row_groups", lambda *a: opened.append(a) or scan(*a)
        )
        measured.clear()
        batches.load_state_dict(states[-2])
        assert len(list(batches)) == 1
        assert len(opened) == 4 and len(measured) <= 16

    def test_the_pass_after_a_resumed_one_is_whole(self):
        batches = stream(RECORDS)
        batches.set_epoch(1)
        seen = ids_in([next(iter(batches))])
        resumed = stream(RECORDS)
        resumed.load_state_dict(batches.state_dict())
        resumed.set_epoch(resumed.epoch)
        assert resumed.resumed and not batches.resumed
        seen += ids_in(resumed)
        assert not resumed.resumed
        assert sorted(seen) == sorted(ids_in(resumed)) == list(range(60))

    @pytest.mark.parametrize(
        ("change", "message"),
        [
            ({"rank": 0, "world_size": 2}, "world_size=1"),
            ({"batch_size": 2}, "batch_size=1"),
            ({"window": 17}, "window"),
            ({"seed": 1}, "seed"),
            ({"eval_fraction": 0.1}, "eval_fraction"),
            ({"source": RECORDS[1:]}, "data"),
            ({"columns": {"system": "preamble"}}, "columns option"),
        ],
    )
    def test_a_state_of_other_settings_is_refused(self, change, message):
        with pytest.raises(ResumeError, match=message):
            stream(**{"source": RECORDS} | change).load_state_dict(stream(RECORDS).state_dict())

    @pytest.mark.parametrize("damage", [{"version": 99}, {"marks": [[1]]}, {"batches": -1}])
    def test_a_damaged_state_is_refused(self, damage):
        batches = stream(RECORDS)
        with pytest.raises(ResumeError):
            batches.load_state_dict(batches.state_dict() | damage)

    @pytest.mark.parametrize("other", [RECORDS[::-1], RECORDS[:2]])
    def test_an_iterable_that_gives_other_records_is_refused(self, other):
        batches = stream(iter(RECORDS))
        state = [batches.state_dict() for _ in batches][6]
        resumed = stream(iter(other))
        resumed.load_state_dict(state)
        with pytest.raises(ResumeError, match="not those"):
            next(iter(resumed))


@pytest.mark.parametrize("num_workers", [0, 2])
class TestThreads:
    def test_an_error_in_the_source_comes_after_the_batches_before_it(self, num_workers):
        def failing():
            yield from RECORDS
            raise OSError("the disk is gone")

        batches = []
        with pytest.raises(OSError, match="the disk is gone"):
            batches.extend(stream(failing(), num_workers=num_workers))
        assert len(ids_in(batches)) >= 60 - 2 * 16
        assert not own_threads()

    def test_an_error_in_a_worker_reaches_the_loop(self, num_workers):
        with pytest.raises(ZeroDivisionError):
            list(stream(RECORDS, transform=lambda image, _: 1 / 0, num_workers=num_workers))
        assert not own_threads()

    def test_an_endless_source_is_read_a_few_windows_ahead_and_closed_on_leaving(self, num_workers):
        read, closed = [], []

        def endless():
            try:
                while True:
                    read.append(None)
                    yield RECORDS[len(read) % 60]
            finally:
                closed.append(True)

        used = 0
        for batch in stream(endless, window=32, num_workers=num_workers, prefetch=2):
            used += len(batch.sample_ids[0])
            assert len(read) - used <= 4 * 32
            if used > 300:
                break
        assert closed and not own_threads()
