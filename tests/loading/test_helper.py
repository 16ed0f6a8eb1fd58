"""Batches that are made in the helper process are those that threads would have made."""

import gc
import itertools
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
import warnings
from contextlib import ExitStack
from functools import partial

import datasets
import numpy as np
import psutil
import pytest
import torch
from PIL import Image, ImageOps
from support import kits, tiny
from support.data import ids_in, image_bytes, processor, records, write_llava
from support.helper import moved

import vlmpack
from vlmpack.errors import BadRecordError, VlmpackWarning
from vlmpack.loading import stats
from vlmpack.loading.helper import offload
from vlmpack.loading.helper.client import HelperError, Session
from vlmpack.loading.helper.wire import Link
from vlmpack.models.guards import ForOwnLoss, ForPreparedModel, are_packed
from vlmpack.models.pixels import image_ops


@pytest.fixture(scope="module", autouse=True)
def session():
    """It keeps one helper alive for all the tests."""
    return Session((), lambda _: False)


@pytest.fixture(autouse=True)
def spare_core(monkeypatch):
    monkeypatch.setattr(offload, "cores_per_rank", lambda: 2)


@pytest.fixture(params=["Loader", "Stream"])
def make(request):
    def make(source, reading=None, **options):
        if request.param == "Stream":
            options |= reading or {}
            return vlmpack.stream(source, processor(), 600, window=8, **options)
        return vlmpack.Loader(vlmpack.load(source, processor(), **reading or {}), 600, **options)

    return make


@pytest.fixture
def path(tmp_path):
    return write_llava(tmp_path, 24)


def contents(batches):
    def plain(value):
        if not torch.is_tensor(value):
            return value
        return type(value), value.dtype, value.shape, np.asarray(value).tobytes()

    return [
        vars(batch)
        | {
            "arguments": {name: plain(value) for name, value in batch.to("cpu").items()},
            "weights": plain(batch.weights),
            "normalize": batch.normalize is None,
        }
        for batch in batches
    ]


def share_in_helper(loader):
    return loader.stats().helper_batches / loader.stats().batches


@pytest.mark.parametrize("kind", ["file", "list", "layout", "dataset"])
def test_batches_states_and_statistics_cross_over(make, path, kind):
    lock = threading.Lock()  # which does not pickle

    def layout(record):
        with lock:
            return record

    source = {"list": records(24), "dataset": datasets.Dataset.from_list(records(24))}.get(
        kind, path
    )
    options = {"uint8": True, "loss_reduction": "sample", "batch_size": 2}
    options["keep_columns"] = ["image" if source is path else "texts"]
    reading = {"layout": layout} if kind == "layout" else {}
    here, there = make(source, reading, **options), moved(make(source, reading, **options))
    assert contents(there) == contents(here)
    assert there.state_dict() == here.state_dict()
    assert (share_in_helper(here), share_in_helper(there)) == (0, 1)
    assert there.stats().stage_seconds.keys() == here.stats().stage_seconds.keys()


@pytest.mark.filterwarnings("ignore:no family covers")
@pytest.mark.parametrize("name", tiny.FAMILIES)
def test_every_family_goes_to_the_helper(name):
    loader = kits.loader(name, 2, num_workers=2)
    expected = contents(loader)
    assert contents(moved(loader)) == expected
    assert share_in_helper(loader) == 1


def test_a_datasets_own_transform_stays_at_home():
    calls = []
    data = datasets.Dataset.from_list(records(8, images=(1,)))
    data = data.with_transform(lambda rows: calls.append(1) or rows)
    loader = moved(vlmpack.Loader(vlmpack.load(data, processor()), 600))
    calls.clear()
    assert len(ids_in(loader)) == len(calls) == 8 and share_in_helper(loader) == 1


def test_packed_ids_are_known_for_as_long_as_their_tensor_lives(make, path):
    loader = moved(make(path))
    ids = [batch["input_ids"] for batch in loader if len(batch.sample_ids[0]) > 1]
    gc.collect()
    assert ids and all(are_packed(each.clone()) for each in ids)


def test_a_transform_keeps_its_state_and_sees_the_loops_changes(make, path):
    seen, inverts = [], False

    def transform(image, generator):
        seen.append(generator.random())
        return ImageOps.invert(image) if inverts else image

    here, there = make(path, transform=transform), moved(make(path, transform=transform))
    inverts = True
    seen.clear()
    assert contents(there) == contents(here)
    assert len(seen) == 48 and sorted(seen[:24]) == sorted(seen[24:])
    assert share_in_helper(there) == 1


def test_errors_and_skips_are_those_of_this_process(make, path):
    strict, lenient = (moved(make(path, on_error=way)) for way in ("raise", "skip"))
    (path.parent / "7.jpg").write_bytes(image_bytes(7, (64, 48), "JPEG")[:-900])
    with pytest.raises(BadRecordError, match="line 8: truncated image"):
        list(strict)
    assert sorted(ids_in(lenient)) == [*range(7), *range(8, 24)]
    assert [entry.id for entry in lenient.skipped] == [7]
    assert share_in_helper(lenient) == 1


def test_what_only_this_process_can_read_is_not_left_out(make, path, monkeypatch):
    from vlmpack.sources.media import image_bytes as module

    loader, odd = moved(make(path, on_error="skip")), path.parent / "7.jpg"
    data, read = odd.read_bytes(), module._read_local
    monkeypatch.setattr(module, "_read_local", lambda p, o: data if p == str(odd) else read(p, o))
    odd.unlink()
    assert sorted(ids_in(loader)) == list(range(24))
    assert 0 < share_in_helper(loader) < 1


def test_a_script_that_has_patched_a_module_keeps_its_own_results(make, path, monkeypatch):
    write = image_ops.write_tiles
    monkeypatch.setattr(image_ops, "write_tiles", lambda canvas, *rest: write(~canvas, *rest))
    loader = moved(make(path))
    assert contents(loader) == contents(make(path))
    assert share_in_helper(loader) == 0


def test_warnings_meet_this_process_filters(make, path):
    loader = moved(make(path, keep_columns=["absent"]))
    with pytest.warns(VlmpackWarning, match="has the column 'absent'"):
        list(loader)
    assert share_in_helper(loader) == 1
    with warnings.catch_warnings():
        warnings.simplefilter("error", VlmpackWarning)
        warnings.filterwarnings("ignore", module="vlmpack.loading")
        list(loader)


def test_work_counts_only_while_the_loop_runs_beside_it(monkeypatch):
    now = [0.0]
    for module, name in ((stats, "perf_counter"), (time, "perf_counter"), (time, "thread_time")):
        monkeypatch.setattr(module, name, lambda: now[0])
    where, meter = offload.Offload((), lambda *_: False, may_move=True), stats.Meter()

    def work(_):
        """The loop runs for a quarter of the job, and is waiting again when that ends."""
        with meter.waiting(ready=0):
            now[0] += 0.3
        now[0] += 0.1
        stack.enter_context(meter.waiting(ready=0))

    with ExitStack() as stack:
        where.run(work, meter)
    assert where._cost == pytest.approx(0.1)


def test_a_short_run_starts_no_helper(make, path):
    loader = make(path)
    for _ in loader.epochs(2):
        time.sleep(0.005)
    assert loader._offload.mover is None


@pytest.mark.parametrize("size", [3, 100_000])
@pytest.mark.parametrize("pin", [False, True])
def test_tensors_keep_their_values_and_classes(size, pin, monkeypatch):
    pinned, empty = [], torch.empty

    def noted(tensor):
        pinned.append(tensor)
        return tensor

    monkeypatch.setattr(torch, "empty", lambda *a, pin_memory, **k: noted(empty(*a, **k)))
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: noted(tensor.clone()))
    numbers = torch.arange(4 * size).reshape(4, size)
    sent = [numbers.as_subclass(ForOwnLoss), numbers.as_subclass(ForPreparedModel), numbers.T]
    sent += [numbers[::2], numbers.bfloat16(), numbers > 5, numbers[:0], torch.tensor(1.5)]
    ours, theirs = map(Link, multiprocessing.Pipe())
    socket.setdefaulttimeout(0.01)
    try:
        other = ours.branch()
    finally:
        socket.setdefaulttimeout(None)
    one = theirs.accept()
    threading.Timer(0.02, one.send, [sent]).start()
    for given, got in zip(sent, other.receive(pin=pin), strict=True):
        assert type(got) is type(given) and got.dtype == given.dtype and torch.equal(got, given)
        storages = [each.untyped_storage()._cdata for each in pinned]
        assert (got.untyped_storage()._cdata in storages) == pin


def test_a_pil_image_is_sent_only_if_it_arrives_the_same(session):
    image = Image.new("RGB", (4, 2), "red")
    assert session.call(partial(np.array, image)).tolist() == np.array(image).tolist()
    image.getexif()[274] = 3
    with pytest.raises(HelperError, match="rotation"):
        session.call(partial(np.array, image))


def test_a_forked_process_leaves_its_parents_helper_alone(path):
    loader = moved(vlmpack.Loader(vlmpack.load(path, processor()), 600))

    def child():
        sys.exit(sorted(ids_in(loader)) != list(range(24)) or share_in_helper(loader) > 0)

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join()
    assert process.exitcode == 0
    assert sorted(ids_in(loader)) == list(range(24)) and share_in_helper(loader) == 1


def test_descriptors_do_not_add_up(make, path, session):
    loader, both = moved(make(path)), (psutil.Process(), psutil.Process(session.helper.process.pid))
    list(loader)
    before = sum(each.num_fds() for each in both)
    held = list(loader.epochs(6))
    assert len(held) > 20 and sum(each.num_fds() for each in both) <= before + 8


def test_a_killed_helper_costs_no_sample(path, session):
    """Last, as the others need the helper."""
    data = vlmpack.load(path, processor())
    loader = moved(vlmpack.Loader(data, 600))
    assert os.getpgid(session.helper.process.pid) != os.getpgid(0)  # so Ctrl-C does not reach it
    batches = loader.epochs(4)
    first = next(batches)
    session.helper.process.send_signal(signal.SIGKILL)
    expected = contents(vlmpack.Loader(data, 600).epochs(4))
    assert contents(itertools.chain([first], batches)) == expected
    assert loader._offload.session is None
