"""The files of `vision_cache` stay within bounds, and whatever befalls them costs only time."""

import errno
import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from support import data as tiny, kits, towers
from support.containers import container_bytes, write

import vlmpack
from vlmpack.models.towers import shelves, store
from vlmpack.sources.containers.columnar import ParquetShard


@pytest.fixture
def run(cache):
    model = towers.freeze(kits.model("idefics3").train())
    data = vlmpack.load(tiny.records(8, images=(1,)), kits.processor("idefics3"))
    expected = towers.gradients_alone(model, data)

    def epoch(source=None, **options):
        """As a new process would. Gives how many images were decoded."""
        store._writer.cache_clear()
        loader = source or vlmpack.Loader(data, 512, model=model, **options)
        with towers.watching(model) as seen:
            towers.assert_equal(towers.gradients_of(model, loader), expected)
        assert bool(seen.work) == bool(seen.decoded)
        return seen.decoded

    epoch.model, epoch.data = model, data
    return epoch


def entries(cache):
    return sorted(path for path in (cache / "towers").rglob("*") if path.is_file())


def with_space(monkeypatch, cache, total):
    def usage(path):
        return SimpleNamespace(free=total - sum(each.stat().st_size for each in entries(cache)))

    monkeypatch.setattr(shutil, "disk_usage", usage)


def test_a_later_run_decodes_nothing_unless_told_to(run, cache):
    assert run(vision_cache=False) == 8
    assert not entries(cache)
    assert [run(), run(), run(seed=1, num_workers=0), run(vision_cache=False)] == [8, 0, 0, 8]


def test_a_hit_does_not_open_the_images_file(cache, tmp_path):
    model = towers.freeze(kits.model("idefics3"))
    data = vlmpack.load(tiny.write_llava(tmp_path, 4), kits.processor("idefics3"))
    loader = vlmpack.Loader(data, model=model)
    expected = towers.gradients_of(model, loader)
    images = list(tmp_path.glob("*.jpg"))
    assert images
    for path in images:
        path.unlink()
    towers.assert_equal(towers.gradients_of(model, loader), expected)


def test_a_hit_does_not_read_the_record_that_holds_the_image(cache, tmp_path):
    path = write(tmp_path / "a.parquet", container_bytes("parquet", tiny.records(4, images=(1, 2))))
    model = towers.freeze(kits.model("idefics3"))
    loader = vlmpack.Loader(vlmpack.load(path, kits.processor("idefics3")), model=model)
    expected = towers.gradients_of(model, loader)
    with mock.patch.object(ParquetShard, "_fetch", side_effect=AssertionError):
        batches = list(loader)
        towers.assert_equal(towers.gradients_of(model, batches), expected)

    # The batch holds no image now, so a tower that turns out to differ fetches it after all.
    model.requires_grad_(True)
    found = towers.gradients_of(model, batches)
    towers.assert_equal(found, towers.gradients_alone(model, loader.data))


def test_damaged_entries_are_made_again(run, cache):
    run()
    cut, flipped, empty, misplaced, sound, *_ = entries(cache)
    cut.write_bytes(cut.read_bytes()[:-100])
    content = bytearray(flipped.read_bytes())
    content[len(content) // 2] ^= 1
    flipped.write_bytes(content)
    empty.write_bytes(b"")
    misplaced.write_bytes(sound.read_bytes())
    assert [run(), run()] == [4, 0]


def test_it_keeps_within_a_quarter_and_still_hits(run, cache, monkeypatch):
    run()
    size = sum(each.stat().st_size for each in entries(cache))
    shutil.rmtree(cache / "towers")
    with_space(monkeypatch, cache, 2 * size)
    run()
    kept = entries(cache)
    assert 0.3 * size < sum(each.stat().st_size for each in kept) <= 0.5 * size
    assert [run(), run(seed=1)] == [8 - len(kept)] * 2

    with_space(monkeypatch, cache, size)  # other files have taken half
    run()
    assert sum(each.stat().st_size for each in entries(cache)) <= 0.25 * size


@pytest.mark.parametrize("is_idle", [True, False])
def test_only_an_idle_shelf_gives_way(run, cache, monkeypatch, is_idle):
    run()
    size, (shelf,) = (
        sum(each.stat().st_size for each in entries(cache)),
        (cache / "towers").iterdir(),
    )
    other = shelf.rename(shelf.with_name("of-another-tower"))
    if is_idle:
        os.utime(other, (0, 0))
    with_space(monkeypatch, cache, int(4.5 * size))
    run()
    assert other.exists() != is_idle
    assert (run() == 0) == is_idle


def test_a_full_disk_gets_space_back(run, cache, monkeypatch):
    write, left = Path.write_bytes, iter([True] * 6)

    def until_full(path, content):
        if "towers" in path.parts and not next(left, False):
            write(path, content[:10])
            raise OSError(errno.EDQUOT, "Disk quota exceeded")
        return write(path, content)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", until_full)
        run()
    assert 0 < len(entries(cache)) < 6
    assert 2 < run() < 8


def test_an_accelerators_outputs_are_written_by_a_thread(run, cache, monkeypatch):
    class Late(shelves.HostCopy):
        def __init__(self, tensors):
            super().__init__(tensors)
            self.is_at_once = False

    monkeypatch.setattr(shelves, "HostCopy", Late)
    run()
    writer = store._writer(os.getpid())
    writer._thread.shutdown()
    assert not writer.waiting
    assert run() == 0


def test_a_stream_keeps_outputs_only_if_asked(run, cache):
    def stream(**options):
        records, processor = tiny.records(8, images=(1,)), kits.processor("idefics3")
        return vlmpack.stream(records, processor, max_tokens=512, model=run.model, **options)

    assert [run(stream()), run(stream(vision_cache=True)), run(stream(vision_cache=True))] == [
        8,
        8,
        0,
    ]


def test_the_command_shows_and_clears(run, cache, command_line):
    run()
    shown = json.loads(command_line("cache", "--json")[1])["kinds"]
    assert shown["towers"] == {"files": 8, "bytes": sum(p.stat().st_size for p in entries(cache))}
    loader = vlmpack.Loader(run.data, 512, model=run.model)
    status, output, _ = command_line("cache", "--clear")
    assert (status, entries(cache)) == (0, [])
    assert "in 8 files" in output.splitlines()[0]
    assert [run(loader), run(loader)] == [8, 0]
