"""Which files a record may name."""

import json

import pytest
from support.containers import picture, write
from support.s3 import s3, s3_server  # noqa: F401

from vlmpack.sources import ReadOptions, open_source


def outcomes(source, **options):
    """For each record, the path of its media or the cause of its fault."""
    shards = open_source(source, ReadOptions(**options))
    found = (sample for shard in shards for _, sample in shard.scan())
    return [getattr(each, "cause", None) or each.media[0].path for each in found]


def naming(*names, field="image"):
    return [{field: name, "caption": "C"} for name in names]


@pytest.fixture
def root(tmp_path):
    for name in ("root/a.png", "root2/id.png", "store/set/b.png", "store/id.png"):
        write(tmp_path / name, picture())
    (tmp_path / "root/set").symlink_to(tmp_path / "store/set")
    return tmp_path / "root"


@pytest.mark.parametrize("field", ["image", "video"])
def test_nothing_outside_a_given_root_is_read(root, field):
    private = f"{root}2/id.png"
    names = ("../root2/id.png", "..\\root2\\id.png", "x/../../root2", private, f"file://{private}")
    records = [*naming(*names, {"path": private}, [private], field=field)]
    assert set(outcomes(records, image_root=root)) == {"path not allowed"}
    assert outcomes(records[3:5], image_root=root, allow_outside_root=True) == [private] * 2
    assert outcomes(records[3:5]) == [private] * 2


def test_what_is_inside_the_root_is_read_however_it_is_spelt(root):
    (alias := root.with_name("alias")).symlink_to(root)
    names = ("a.png", "a", f"{root}/a.png", "../root/a.png", "set/../a.png")
    assert outcomes(naming(*names), image_root=root) == [f"{root}/a.png"] * 5
    assert outcomes(naming(f"{root}/a.png"), image_root=alias) == [f"{root}/a.png"]
    assert outcomes(naming("set/b.png"), image_root=root) == [f"{root}/set/b.png"]


def test_an_image_beside_its_caption_is_read_whatever_the_root(root):
    write(root.with_name("root2") / "id.txt", "C")
    assert outcomes(f"{root}2", image_root=root) == [f"{root}2/id.png"]


def test_a_remote_record_names_no_local_file_outside_the_root(root, s3):  # noqa: F811
    names = (f"{root}/a.png", f"file://{root}/a.png", f"{root}2/id.png", "../b.png")
    url = s3.put("set/a.jsonl", "\n".join(map(json.dumps, naming(*names))).encode())
    how = {"storage_options": s3.options, "allow_outside_root": True}
    refused = "path not allowed"
    assert outcomes(url, **how) == [refused] * 3 + [s3.url("b.png")]
    assert outcomes(url, image_root=root, **how) == [f"{root}/a.png"] * 2 + [refused] * 2
    assert outcomes(url, image_root=s3.url("set"), storage_options=s3.options) == [refused] * 4


def test_a_hub_record_names_no_local_file_but_its_own_downloads(root, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "DOWNLOADED_DATASETS_PATH", root.with_name("store"))
    own = f"{root.parent}/store/id.png"
    table = datasets.Dataset.from_list(naming(f"{root}/a.png", "a.png", own))
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: table)
    monkeypatch.chdir(root)
    assert outcomes("org/set") == ["path not allowed"] * 2 + [own]
    assert outcomes("org/set", image_root=root) == [f"{root}/a.png"] * 2 + [own]
