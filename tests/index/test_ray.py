import json
import sys
from pathlib import Path

import pytest
from support.data import image_bytes, processor, write_jsonl, write_llava
from support.processes import python

import vlmpack


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ray")
    (folder / "a.png").write_bytes(image_bytes(0))
    for shard in range(5):
        lines = [
            {
                "folder": str(folder),
                "shard": shard,
                "first": line == 0,
                "images": ["missing.png" if line == 2 else "a.png"],
                "texts": [{"user": f"Shard {shard}?", "assistant": "red " * (line + 1)}],
            }
            for line in range(6)
        ]
        write_jsonl(folder / f"{shard}.jsonl", lines)
    # Without this file Ray asks cloud metadata services where it runs, even with statistics off.
    (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    python(
        Path(__file__).with_name("job_ray.py"),
        folder,
        HOME=str(folder),
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # on any system, this keeps Ray on loopback
    )
    results = json.loads((folder / "results.json").read_text())
    assert results["address"].startswith("127.0.0.1:")
    return results


def test_ray_gives_the_same_index_and_repeats_only_a_killed_worker_s_shard(job):
    assert job["killed worker"]["tables"] == job["local"]["tables"]
    assert job["killed worker"]["measured"] == [0, 1, 2, 2, 3, 4]


def test_a_killed_driver_loses_only_the_shards_in_flight(job):
    assert job["killed driver"]["tables"] == job["local"]["tables"]
    assert set(job["killed driver"]["measured"]) == {3, 4}


def test_a_missing_extra_names_its_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(vlmpack.SettingsError, match='pip install "ray>='):
        vlmpack.load(write_llava(tmp_path, 1), processor(), ray_address="127.0.0.1:1")
