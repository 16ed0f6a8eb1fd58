"""The cache on read-only disks, under locks that other nodes ignore, and after kill -9."""

import fcntl
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest
from support.containers import container_bytes
from support.data import contents, ids_in, processor, records, write_llava

import vlmpack
from vlmpack import cache as cache_module
from vlmpack.index import Measurer, cooperative
from vlmpack.sources.storage import shard_cache

NOBODY = 65534
FORK = multiprocessing.get_context("fork")


def exit_code_of(function):
    process = FORK.Process(target=function)
    process.start()
    process.join()
    return process.exitcode


@pytest.fixture
def public():
    """A folder that another user can enter, which pytest's own are not."""
    folder = Path(tempfile.mkdtemp())
    yield folder
    subprocess.run(["chmod", "-R", "u+w", folder], check=True)
    shutil.rmtree(folder)


def make_read_only(folder):
    subprocess.run(["chmod", "-R", "a=rX", folder], check=True)


@pytest.mark.parametrize("where", ["VLMPACK_CACHE", "XDG_CACHE_HOME"])
def test_a_read_only_cache_is_used_and_added_to_elsewhere(public, monkeypatch, where):
    monkeypatch.delenv("VLMPACK_CACHE")
    monkeypatch.setenv(where, str(public / "cache"))
    (path := public / "a.parquet").write_bytes(container_bytes("parquet", records(8)))
    other = write_llava(public, 2)
    data = vlmpack.load(path, processor())
    expected = contents(data)
    list(vlmpack.Loader(data, 1024))
    (copy,) = public.rglob("*.copy")
    copy.write_bytes(copy.read_bytes()[::-1])
    make_read_only(public)
    public.chmod(0o755)
    (spare := public / "tmp").mkdir()
    spare.chmod(0o777)

    def as_another_user():
        tempfile.tempdir = str(spare)
        if not os.getuid():
            os.setuid(NOBODY)
        assert len(vlmpack.load(other, processor())) == 2
        Measurer.table = None
        data = vlmpack.load(path, processor())
        assert contents(data) == expected
        assert sorted(ids_in(vlmpack.Loader(data, 1000))) == list(range(8))

    assert exit_code_of(as_another_user) == 0
    assert [file for file in spare.rglob("*.bin") if not file.is_symlink()]


def as_owner_who_is_not_root(folder, function):
    """Root may read anything. The child gives the folder to another user, and becomes that user."""

    def run():
        if not os.getuid():
            subprocess.run(["chown", "-R", str(NOBODY), folder], check=True)
            os.setuid(NOBODY)
        function()

    assert exit_code_of(run) == 0


def test_lock_files_that_cannot_be_opened_stop_nothing(public, monkeypatch):
    monkeypatch.setenv("VLMPACK_CACHE", str(public / "cache"))
    (path := public / "a.parquet").write_bytes(container_bytes("parquet", records(8)))
    expected = ids_in(vlmpack.Loader(vlmpack.load(path, processor()), 1024))
    files = [file for file in (public / "cache").rglob("*") if file.is_file()]
    for file in files:
        stem = file.name[:2] if file.parent.name == "files" else file.name.partition(".")[0]
        (lock := file.with_name(f"{stem}.lock")).touch()
        lock.chmod(0)
        file.chmod(0)

    def train():
        assert ids_in(vlmpack.Loader(vlmpack.load(path, processor()), 1024)) == expected

    as_owner_who_is_not_root(public, train)


@pytest.mark.parametrize("kind", ["json", "parquet"])
def test_a_data_file_that_becomes_unreadable_is_named(public, monkeypatch, kind):
    monkeypatch.setenv("VLMPACK_CACHE", str(public / "cache"))
    (folder := public / "data").mkdir()
    path = write_llava(folder, 4) if kind == "json" else folder / f"a.{kind}"
    if kind != "json":
        path.write_bytes(container_bytes(kind, records(4)))
    ids_in(vlmpack.stream(path, processor(), 1024))  # imports all, from where only root may read
    ids_in(vlmpack.Loader(vlmpack.load(path, processor()), 1024))

    def train():
        for closed in (path, folder):
            loader = vlmpack.Loader(vlmpack.load(path, processor()), 1024)
            stream = vlmpack.stream(path, processor(), 1024)
            closed.chmod(0)
            for read in (loader, stream):
                with pytest.raises(vlmpack.VlmpackError, match=f"{path}: Permission denied"):
                    list(read)
            with pytest.raises(vlmpack.VlmpackError, match=str(path)):
                vlmpack.load(path, processor())
            closed.chmod(0o700)

    as_owner_who_is_not_root(public, train)


def test_compiled_code_needs_no_writable_install_or_home(public):
    package = Path(vlmpack.__file__).parent
    shutil.copytree(package, public / "vlmpack", ignore=shutil.ignore_patterns("__pycache__"))
    make_read_only(public)
    # Only the effective user changes, and only while numba looks for a folder to write in: the
    # interpreter itself may lie where another user cannot read.
    program = f"""
import os, numba, numpy
from numba.core.dispatcher import Dispatcher
enable = Dispatcher.enable_caching
def as_another_user(self):
    os.getuid() or os.seteuid({NOBODY})
    try: enable(self)
    finally: os.seteuid(os.getuid())
Dispatcher.enable_caching = as_another_user
from vlmpack import load
from vlmpack.models.pixels import fused_resize, image_ops
print(fused_resize.__file__)
"""
    places = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "PYTHONPATH"), str(public))
    environment = {k: v for k, v in os.environ.items() if k != "NUMBA_CACHE_DIR"} | places
    printed = subprocess.check_output([sys.executable, "-B", "-c", program], env=environment)
    assert printed.startswith(bytes(public))


def test_a_node_that_another_overtakes_still_gets_every_record(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    monkeypatch.setattr(cooperative, "CHUNK_RECORDS", 2)
    path, table = write_llava(tmp_path, 7), Measurer.table

    def overtaken(*arguments):
        monkeypatch.setattr(Measurer, "table", table)
        assert exit_code_of(lambda: vlmpack.load(path, processor())) == 0
        return table(*arguments)

    monkeypatch.setattr(Measurer, "table", overtaken)
    assert len(vlmpack.load(path, processor())) == 7


def test_another_node_s_copy_in_progress_is_kept_until_it_is_old(cache, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)

    def on_another_node(wait):
        cache_module.this_machine = lambda: "0" * 16
        cache_module.ABANDONED_AFTER_SECONDS = wait
        shard_cache.open_copy(f"other{wait}", [b"y"], 1e-9)

    def content(wait):
        yield b"x"
        assert exit_code_of(lambda: on_another_node(wait)) == 0

    os.close(shard_cache.open_copy("a", content(3600), None)[0])
    with pytest.raises(vlmpack.VlmpackError, match="removed it meanwhile"):
        shard_cache.open_copy("b", content(-1), None)


def test_kill_9_leaves_no_worker_and_no_partial_file(tmp_path, cache):
    path = write_llava(tmp_path, 3)
    processor()

    def die_with_a_worker():
        def die(descriptor):
            (tmp_path / "pids").write_text(
                " ".join(str(c.pid) for c in psutil.Process().children())
            )
            os.kill(os.getpid(), signal.SIGKILL)

        Measurer.keys = lambda self, shards: ["key"]
        os.fsync = die
        vlmpack.load(path, processor(), num_workers=2)

    def is_alive(pid):
        return cache_module._is_running(int(pid))

    (process := FORK.Process(target=die_with_a_worker)).start()
    while process.is_alive():
        time.sleep(0.05)
    assert [*cache.rglob("*.partial")]
    workers = (tmp_path / "pids").read_text().split()
    assert workers
    for _ in range(1200):
        if not any(map(is_alive, workers)):
            break
        time.sleep(0.1)
    assert not any(map(is_alive, workers))
    vlmpack.load(path, processor())
    assert not [*cache.rglob("*.partial")]
