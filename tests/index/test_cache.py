import copy
import errno
import itertools
import multiprocessing
import os
import signal
import sys
import threading
import time
from types import SimpleNamespace

import cloudpickle
import numpy as np
import pytest
from PIL import ImageFile
from support import kits
from support.data import (
    ids_in,
    image_bytes,
    llava_record,
    processor,
    write_jsonl,
    write_llava,
)
from support.s3 import s3, s3_server  # noqa: F401

import vlmpack
from vlmpack.cache import CacheError
from vlmpack.index import Measurer, cooperative, workers
from vlmpack.index.stored import read_table, write_tables
from vlmpack.index.table import FORMAT_VERSION
from vlmpack.sources.storage.network import ATTEMPTS

pytestmark = pytest.mark.usefixtures("cache")


@pytest.fixture
def measured(monkeypatch):
    """The records that get measured in this process."""
    seen = []
    lines = Measurer.lines
    monkeypatch.setattr(Measurer, "lines", lambda self, r: seen.extend(r) or lines(self, r))
    return seen


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(cooperative, "CHUNK_RECORDS", 4)


def tables(data):
    return [segment.table().to_pylist() for segment in data.index.segments]


def test_measuring_decodes_no_pixels(tmp_path, monkeypatch):
    (tmp_path / "a.png").write_bytes(image_bytes(0))
    path = write_jsonl(tmp_path / "a.jsonl", [llava_record("<image>", image="a.png")])
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda self: pytest.fail("decoded"))
    assert vlmpack.load(path, processor()).ids == [0]


def test_a_second_load_measures_nothing(tmp_path, measured):
    path = write_llava(tmp_path, 6)
    first = vlmpack.load(path, processor())
    assert len(measured) == 6
    assert vlmpack.load(path, processor()).fingerprint == first.fingerprint
    assert len(measured) == 6


def test_only_a_new_file_is_measured(tmp_path, measured):
    write_llava(tmp_path, 5, name="b.jsonl")
    vlmpack.load(str(tmp_path / "*.jsonl"), processor())
    write_llava(tmp_path, 3, name="a.jsonl", first=5)
    data = vlmpack.load(str(tmp_path / "*.jsonl"), processor())
    assert len(measured) == 8
    assert "Question 5?" in data.conversation(0).turns[0].text
    assert "Question 0?" in data.conversation(3).turns[0].text


def other_tokenizer(changed):
    changed.tokenizer.add_tokens(["Question"])


def other_template(changed):
    changed.chat_template = changed.chat_template.replace("| capitalize }}: ", "}} says: ")


def other_image_settings(changed):
    changed.image_processor.do_image_splitting = False


@pytest.mark.parametrize("change", [other_tokenizer, other_template, other_image_settings])
def test_a_changed_processor_is_measured_again(tmp_path, change):
    path = write_llava(tmp_path, 3)
    before = vlmpack.load(path, processor())
    changed = copy.deepcopy(processor())
    change(changed)
    assert (vlmpack.load(path, changed).index.tokens != before.index.tokens).all()


@pytest.mark.parametrize("library", ["transformers", "tokenizers", "jinja2"])
def test_another_version_measures_again_and_keeps_states(tmp_path, measured, monkeypatch, library):
    path = write_llava(tmp_path, 3)
    before = vlmpack.load(path, processor()).fingerprint
    monkeypatch.setattr(f"{library}.__version__", sys.modules[library].__version__ + ".post1")
    assert vlmpack.load(path, processor()).fingerprint == before
    assert len(measured) == 6


def test_a_processor_whose_code_was_edited_is_measured_again(tmp_path, monkeypatch):
    path = write_llava(tmp_path, 3)
    llava = copy.deepcopy(kits.processor("llava-next"))
    before = vlmpack.load(path, llava)
    count = type(llava)._get_number_of_features
    monkeypatch.setattr(type(llava), "_get_number_of_features", lambda *a: count(*a) + 1)
    assert (vlmpack.load(path, llava).index.tokens == before.index.tokens + 1).all()


def test_an_edited_file_is_measured_again(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [llava_record("Hi", "red")])
    before = vlmpack.load(path, processor())
    stamp = path.stat()
    write_jsonl(path, [llava_record("Hi", "bar")])
    os.utime(path, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    assert vlmpack.load(path, processor()).fingerprint["data"] != before.fingerprint["data"]


def test_a_replaced_image_is_noticed_and_its_new_size_cached(tmp_path, measured):
    path = write_llava(tmp_path, 3)
    before = vlmpack.load(path, processor())
    (tmp_path / "1.jpg").write_bytes(image_bytes(9, (200, 20), "JPEG"))
    after = vlmpack.load(path, processor())
    assert (after.index.tokens != before.index.tokens).tolist() == [False, True, False]
    measured.clear()
    assert vlmpack.load(path, processor()).fingerprint == after.fingerprint
    assert not measured


def test_an_image_that_turns_up_is_noticed(tmp_path):
    path = write_llava(tmp_path, 3)
    (tmp_path / "2.jpg").rename(tmp_path / "away")
    with pytest.warns(vlmpack.VlmpackWarning):
        assert vlmpack.load(path, processor(), on_error="skip").ids == [0, 1]
    (tmp_path / "away").rename(tmp_path / "2.jpg")
    assert vlmpack.load(path, processor()).ids == [0, 1, 2]


def test_an_image_server_s_outage_is_not_remembered(tmp_path, s3):  # noqa: F811
    s3.put("a.png", image_bytes(0))
    lines = [llava_record("Hi"), llava_record("<image>", image=s3.web_url("a.png"))]
    path = write_jsonl(tmp_path / "a.jsonl", lines)
    s3.fail("throttle", times=2 * ATTEMPTS)
    with pytest.warns(vlmpack.VlmpackWarning, match="unreachable image"):
        assert vlmpack.load(path, processor(), allow_urls=True, on_error="skip").ids == [0]
    assert vlmpack.load(path, processor(), allow_urls=True).ids == [0, 1]


@pytest.mark.parametrize("keep", [0, 0.5])
def test_a_damaged_cache_is_measured_again(tmp_path, cache, keep):
    path = write_llava(tmp_path, 4)
    expected = vlmpack.load(path, processor()).index.tokens.copy()
    for file in list(cache.rglob("*.arrow")):
        content = file.read_bytes()
        file.unlink()
        file.write_bytes(content[: int(len(content) * keep)])
    assert np.array_equal(vlmpack.load(path, processor()).index.tokens, expected)


def test_a_file_of_another_format_version_is_not_read(tmp_path):
    table = vlmpack.load(write_llava(tmp_path, 2), processor()).index.segments[0].table()
    write_tables(tmp_path / "same", table.schema, [table])
    later = {"vlmpack.index": str(FORMAT_VERSION + 1)}
    write_tables(tmp_path / "next", table.schema.with_metadata(later), [table])
    assert read_table(tmp_path / "same").equals(table)
    assert read_table(tmp_path / "next") is None


def test_a_full_disk_is_named_and_leaves_no_half_file(tmp_path, cache, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    path = write_llava(tmp_path, 4)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        with pytest.raises(CacheError, match=r"No space left.*VLMPACK_CACHE"):
            vlmpack.load(path, processor())
    assert not [*cache.rglob("*.partial"), *cache.rglob("*.arrow")]
    assert len(vlmpack.load(path, processor())) == 4


def forked(function):
    process = multiprocessing.get_context("fork").Process(target=function)
    process.start()
    return process


@pytest.mark.usefixtures("small_chunks")
def test_a_kill_loses_only_the_chunk_in_hand(tmp_path, measured):
    path = write_llava(tmp_path, 18)
    processor()

    def die_in_third_chunk():
        lines = Measurer.lines
        Measurer.lines = lambda self, records: (
            os.kill(os.getpid(), signal.SIGKILL) if len(measured) >= 8 else lines(self, records)
        )
        vlmpack.load(path, processor())

    (process := forked(die_in_third_chunk)).join()
    assert process.exitcode == -signal.SIGKILL
    data = vlmpack.load(path, processor())
    assert len(measured) == 10
    assert sorted(ids_in(vlmpack.Loader(data, 1024))) == list(range(18))


@pytest.mark.usefixtures("small_chunks")
def test_processes_that_start_together_share_one_file(tmp_path, measured, monkeypatch):
    path = write_llava(tmp_path, 48)
    processor()
    everyone_has_a_chunk = multiprocessing.get_context("fork").Barrier(3, timeout=120)

    def load():
        lines = Measurer.lines

        def meet_first(self, records):
            if not measured:
                everyone_has_a_chunk.wait()
            return lines(self, records)

        Measurer.lines = meet_first
        data = vlmpack.load(path, processor())
        (tmp_path / f"{os.getpid()}.out").write_text(f"{len(measured)} {data.fingerprint['data']}")

    for process in [forked(load) for _ in range(3)]:
        process.join()
    results = [file.read_text().split() for file in tmp_path.glob("*.out")]
    assert len(results) == 3
    assert sum(int(count) for count, _ in results) == 48
    monkeypatch.setenv("VLMPACK_CACHE", str(tmp_path / "alone"))
    assert {found for _, found in results} == {vlmpack.load(path, processor()).fingerprint["data"]}


def test_worker_processes_give_the_same_index(tmp_path, monkeypatch):
    for number in range(3):
        write_llava(tmp_path, 4, name=f"{number}.jsonl", first=4 * number)
    alone = vlmpack.load(str(tmp_path / "*.jsonl"), processor())
    monkeypatch.setenv("VLMPACK_CACHE", str(tmp_path / "second"))
    # This process only waits, so that the worker has to do it all.
    monkeypatch.setattr(cooperative, "_join", lambda *arguments: None)

    def wait_for_worker(job, *arguments, wait):
        for _ in range(1200):
            if not wait or job.path.exists():
                return
            time.sleep(0.1)
        pytest.fail("no worker measured the shard")

    monkeypatch.setattr(cooperative, "_lead", wait_for_worker)
    together = vlmpack.load(str(tmp_path / "*.jsonl"), processor(), num_workers=2)
    assert tables(together) == tables(alone)
    assert not multiprocessing.active_children()


@pytest.mark.parametrize(
    ("seconds", "options", "daemon", "expected"),
    [(0.01, {}, False, 0), (4, {}, False, 3), (4, {"num_workers": 1}, False, 0), (4, {}, True, 0)],
)
def test_workers_join_slow_measuring(tmp_path, monkeypatch, seconds, options, daemon, expected):
    started, clock = [], itertools.count(step=seconds)
    monkeypatch.setattr(workers, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    monkeypatch.setattr(workers, "_start", lambda count, *rest: started.append(count))
    monkeypatch.setattr("loky.cpu_count", lambda: 4)
    monkeypatch.setitem(multiprocessing.current_process()._config, "daemon", daemon)
    vlmpack.load(write_llava(tmp_path, 4), processor(), **options)
    assert sum(started) == expected


@pytest.mark.parametrize("in_worker", ["As the script set it", "As the module has it"])
def test_a_worker_whose_layout_differs_measures_nothing(tmp_path, monkeypatch, in_worker, recwarn):
    def start(count, jobs, measurer, expected, pools):
        with monkeypatch.context() as patch:
            patch.setenv("PROMPT", in_worker)
            workers._work(cloudpickle.dumps((jobs, measurer, expected)))
        helped.append(jobs[0].path.exists())

    def layout(record):
        return {"question": os.getenv("PROMPT"), "answer": record["a"]}

    helped, path = [], tmp_path / "a.jsonl"
    path.write_text('{"a": "red"}')
    monkeypatch.setenv("PROMPT", "As the script set it")
    monkeypatch.setattr(workers, "_start", start)
    data = vlmpack.load(path, processor(), layout=layout, num_workers=2)
    assert "As the script set it" in processor().decode(data.sample(0)["input_ids"][0])
    warned = any("without workers" in str(each.message) for each in recwarn)
    assert helped == [not warned] == ["script" in in_worker]


def test_a_remote_cache_gets_what_was_measured_and_not_sent(tmp_path, s3, monkeypatch, measured):  # noqa: F811
    path = write_llava(tmp_path, 3)
    monkeypatch.delenv("VLMPACK_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "first"))
    vlmpack.load(path, processor())
    monkeypatch.setenv("VLMPACK_CACHE", s3.url("cache"))
    vlmpack.load(path, processor())
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "second"))
    monkeypatch.setattr("vlmpack.mirror.publish", lambda path: pytest.fail("sent again"))
    vlmpack.load(path, processor())
    assert len(measured) == 3


def test_a_worker_s_task_is_pickled_before_measuring_goes_on(tmp_path, monkeypatch):
    """On another thread, pickling fails as the memos grow, and one core does all the work."""
    threads = []

    def reduce(self, protocol):
        threads.append(threading.current_thread())
        return object.__reduce_ex__(self, protocol)

    monkeypatch.setattr(cooperative.MeasureJob, "__reduce_ex__", reduce, raising=False)
    vlmpack.load(write_llava(tmp_path, 3), processor(), num_workers=2)
    assert threads == [threading.current_thread()]
