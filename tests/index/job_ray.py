"""Start a Ray cluster on loopback, measure on it with faults, and write what happened."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import ray
from support.data import processor
from support.ray_layout import logged

import vlmpack

folder = Path(sys.argv[1])
shards, log = str(folder / "*.jsonl"), folder / "measured.log"


def load(cache, **how):
    os.environ["VLMPACK_CACHE"] = str(folder / cache)
    log.write_text("")
    data = vlmpack.load(shards, processor(), layout=logged, on_error="skip", **how)
    tables = [segment.table().to_pylist() for segment in data.index.segments]
    return {"tables": tables, "measured": sorted(map(int, log.read_text().split()))}


def stored(cache):
    return len(list((folder / cache).rglob("*.arrow")))


if len(sys.argv) > 2:
    load("killed driver", ray_address=sys.argv[2])
    sys.exit("this driver should have been killed")

cluster = ray.init(address="local", num_cpus=1, include_dashboard=False, object_store_memory=10**8)
address = cluster.address_info["gcs_address"]
try:
    results = {"address": address, "local": load("local")}

    (folder / "kill-2").touch()
    results["killed worker"] = load("killed worker", ray_address=address)

    (folder / "hold-3").touch()
    driver = subprocess.Popen([sys.executable, __file__, folder, address])
    while stored("killed driver") < 3 and driver.poll() is None:
        time.sleep(0.1)
    driver.kill()
    driver.wait()
    (folder / "hold-3").unlink()
    results["killed driver"] = load("killed driver", ray_address=address)
finally:
    ray.shutdown()
(folder / "results.json").write_text(json.dumps(results))
