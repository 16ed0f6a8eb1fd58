"""The Ray Train example on a cluster on loopback, unbroken and with a worker that dies."""

import os
import sys
from pathlib import Path
from unittest.mock import patch

import torch
from support import data as tiny
from support.processes import ROOT, TESTS
from support.training import MAX_TOKENS, check_gradients, ids_of, watching

import vlmpack
from vlmpack.audit.verdict import audit_logs

EXAMPLES = ROOT / "examples"


def watched(dies_at, config):
    import ray.train
    import train_ray
    from torch.optim.optimizer import register_optimizer_step_post_hook

    rank, out = torch.distributed.get_rank(), config["flags"].out
    loaded = train_ray.load_model_and_data(config["flags"])

    def die(*_):
        if rank == 1 and len(run.rates) == dies_at and not (out / "died").exists():
            ray.train.get_all_reported_checkpoints()  # waits until Ray knows of the first
            (out / "died").touch()
            os._exit(1)

    with (
        watching() as (run, finish),
        register_optimizer_step_post_hook(die),
        patch.object(train_ray, "load_model_and_data", return_value=loaded),
    ):
        train_ray.on_each_worker(config)
        finish(loaded[0])
    torch.save(run, out / f"{rank}.pt")


def fit(folder, name, dies_at=None):
    import train_ray

    flags = f"--max-tokens {MAX_TOKENS} --grad-accum 2 --epochs 2 --save-steps 1".split()
    places = [folder / "data.jsonl", "--model", folder / "model", "--out", folder / name]
    with patch.object(sys, "argv", ["train_ray.py", *map(str, places), *flags]):
        train_ray.fit(train_ray.parse_flags(""), lambda config: watched(dies_at, config))
    audit = audit_logs(folder / name / "logs")
    assert audit.ok, audit.to_dict()
    return [torch.load(folder / name / f"{rank}.pt", weights_only=False) for rank in range(2)]


def main(folder):
    # Without this file Ray asks cloud metadata services where it runs, even with statistics off.
    (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    os.environ.update(
        HOME=str(folder),
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # on any system, this keeps Ray on loopback
        GLOO_SOCKET_IFNAME="lo",
        PYTHONPATH=os.pathsep.join(map(str, (TESTS, EXAMPLES))),
    )
    sys.path.insert(0, str(EXAMPLES))
    import ray

    tiny.model().save_pretrained(folder / "model")
    tiny.processor().save_pretrained(folder / "model")
    data = vlmpack.load(tiny.write_llava(folder, 24, name="data.jsonl"), tiny.processor())
    cluster = ray.init(
        address="local", num_cpus=2, include_dashboard=False, object_store_memory=10**8
    )
    try:
        assert cluster.address_info["gcs_address"].startswith("127.0.0.1:")
        whole, resumed = fit(folder, "whole"), fit(folder, "resumed", dies_at=2)
    finally:
        ray.shutdown()

    assert ids_of(whole, epoch=0) == ids_of(whole, epoch=1) == list(data.split(0.1)[0].ids)
    check_gradients(whole[1].gradients, tiny.model(), data, ids_of(whole, epoch=0, step=0))
    for unbroken, rest in zip(whole, resumed, strict=True):
        assert (rest.batches[0].epoch, rest.batches[0].step) == (0, 1)
        assert rest.batches == unbroken.batches[2:]
        torch.testing.assert_close(rest.weights, unbroken.weights, rtol=0, atol=0)
    print(
        f"{len(whole[0].rates)} steps gave each sample once an epoch, with one process's "
        "gradients. After a worker died within an epoch, the weights came out the same."
    )


if __name__ == "__main__":
    main(Path.cwd())
