"""Losing the images' folder or store stops a job. Losing one image skips one record."""

# ruff: noqa: F811
import os
import shutil

import pytest
from support.containers import container_bytes, write
from support.data import ids_in, image_bytes, llava_record, processor, write_jsonl
from support.s3 import s3, s3_server  # noqa: F401

import vlmpack
from vlmpack.sources.storage.network import StorageError

COUNT = 12


def records(name="images/{}.png"):
    return [llava_record(f"<image>{n}?", image=name.format(n)) for n in range(COUNT)]


def local_data(folder, name="images/{}.png"):
    for number in range(COUNT):
        write(folder / name.format(number), image_bytes(number))
    return write_jsonl(folder / "a.jsonl", records(name))


def loader_of(source, **options):
    data = vlmpack.load(source, processor(), **options)
    return vlmpack.Loader(data, 512, strategy="ffd", on_error="skip", num_workers=0)


def unmount(folder):
    shutil.rmtree(folder)
    folder.mkdir()


@pytest.mark.parametrize("kind", ["loader", "stream"])
@pytest.mark.parametrize(
    ("lose", "message"),
    [(shutil.rmtree, "was removed"), (unmount, "is now empty"), (lambda f: f.chmod(0), "denied")],
)
def test_a_lost_folder_stops_the_job(tmp_path, kind, lose, message):
    if message == "denied" and os.geteuid() == 0:
        pytest.skip("root may enter any folder")
    path = local_data(tmp_path)
    if kind == "loader":
        batches = loader_of(path)
    else:
        batches = vlmpack.stream(path, processor(), max_tokens=512, on_error="skip")
        assert len(ids_in(batches)) == COUNT
        batches.set_epoch(1)
    lose(tmp_path / "images")
    with pytest.raises(StorageError, match=f"Lost access.*{message}"):
        list(batches)
    assert not batches.skipped


@pytest.mark.parametrize("name", ["images/{}.png", "images/{}/only.png"])
def test_one_missing_file_is_a_bad_record(tmp_path, name):
    loader = loader_of(local_data(tmp_path, name))
    (tmp_path / name.format(3)).unlink()
    assert len(ids_in(loader)) == COUNT - 1
    assert [(entry.id, entry.cause) for entry in loader.skipped] == [(3, "missing image")]


def test_a_wrong_image_root_is_named_at_load(tmp_path):
    with pytest.raises(vlmpack.DataError, match=r"missing image.*image_root"):
        loader_of(local_data(tmp_path), image_root=tmp_path / "elsewhere")


@pytest.mark.parametrize("kind", ["s3", "web", "links"])
def test_one_refused_image_is_skipped_and_a_refusing_store_stops_the_job(s3, kind):
    for number in range(COUNT):
        s3.put(f"images/{number}.png", image_bytes(number))
    name = s3.web_url("images/") + "{}.png" if kind == "links" else "images/{}.png"
    url = s3.put("set/a.jsonl", container_bytes("jsonl", records(name)))
    root = {"s3": s3.url(), "web": s3.web_url(""), "links": None}[kind]
    loader = loader_of(url, image_root=root, allow_urls=kind == "links")
    denied = 403, "AccessDenied", {}
    s3.refuse = lambda method, path: denied if path.endswith("/3.png") else None
    assert len(ids_in(loader)) == COUNT - 1
    refusals = [denied, (404, "NoSuchKey", {})] + [(400, "ExpiredToken", {})] * (kind == "s3")
    for refusal in refusals:
        s3.refuse = lambda method, path, refusal=refusal: refusal
        with pytest.raises(StorageError, match=r"Lost access|ExpiredToken"):
            list(loader)
    assert [entry.id for entry in loader.skipped] == [3]
