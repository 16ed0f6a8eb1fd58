"""Two ranks from each of Lightning's own launchers, with loaders that are made before `fit`."""

import os
import sys
from pathlib import Path

from lightning.pytorch.callbacks import ModelCheckpoint
from support import data as tiny
from support.lightning import Watched, make_trainer

import vlmpack

folder = Path(sys.argv[1])


def fit(name, strategy, loader, val=None, resume=None, **options):
    trainer = make_trainer(
        strategy=strategy, devices=2, max_epochs=2, accumulate_grad_batches=2, **options
    )
    trainer.fit(Watched(folder / name), loader, val, ckpt_path=resume)


if __name__ == "__main__":
    file = folder / "data.jsonl"
    train, val = vlmpack.load(file, tiny.processor()).split(0.25)
    loaders = [vlmpack.Loader(data, 320) for data in (train, val, train)]
    streams = [vlmpack.stream(file, tiny.processor(), 320, window=8) for _ in range(2)]
    if "spawn" in sys.argv[2:] and "LOCAL_RANK" not in os.environ:
        fit("spawn", "ddp_spawn", *loaders[:2])
    for name, loader, again in (("loader", *loaders[::2]), ("stream", *streams)):
        saving = ModelCheckpoint(folder / name, "{step}", every_n_train_steps=1, save_top_k=-1)
        fit(name, "ddp", loader, loaders[1], callbacks=[saving])
        fit(f"{name}-resumed", "ddp", again, resume=folder / name / "step=1.ckpt")
