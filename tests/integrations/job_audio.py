"""Two ranks train on images, video, audio and text, with every encoder waiting for both.

Rank 0 writes how far the gradients are from those of one process with no dummies.
"""

import json
import sys
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist
from support import chats, kits, tiny
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import vlmpack


def mixture(processor, folder):
    def source(marker, **media):
        question = {"role": "user", "content": f"{marker}What?"}
        records = [{"messages": [question, {"role": "assistant", "content": "No"}], **media}]
        return vlmpack.load(records, processor, video_max_pixels=64 * 64)

    film = str(folder / "film.mp4")
    sources = {
        "image": source("<image>", image=chats.image(70, 31).pil),
        "video": source("<video>", video=film),
        "both": source("<video>", video=film, use_audio_in_video=True),
        "audio": source("<audio>", audio=kits.spoken(9000)),
        "text": source(""),
    }
    return vlmpack.mix(sources)


def load(saved):
    processor, model = tiny.load(saved)
    for name, weight in model.named_parameters():
        weight.requires_grad_("audio_bos_eos_token" not in name)  # which transformers never uses
    return processor, model


def gradients(model, wrapped, loader):
    for batch in loader:
        vlmpack.scale_loss(wrapped(**batch), batch).backward()
    grads = {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}
    return {name: getattr(each, "full_tensor", each.clone)() for name, each in grads.items()}


def main(saved, folder):
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    processor, alone = load(saved)
    data, how = mixture(processor, folder), {"strategy": "pad", "grad_accum": 3}
    whole = vlmpack.Loader(data, 512, rank=0, world_size=1, dummy_image=False)
    expected = gradients(alone, alone, whole)
    for kind in ("ddp", "fsdp2"):
        model = wrapped = load(saved)[1]
        loader = vlmpack.Loader(data, 512, model=model, **how)
        if kind == "ddp":
            wrapped = DistributedDataParallel(model)
        else:
            towers = [m for name, m in model.named_modules() if name.endswith(("tower", "visual"))]
            for module in (*towers, model):
                fully_shard(module)
        found = gradients(model, wrapped, loader)
        if dist.get_rank() == 0:
            worst = max((found[name] - each).abs().max().item() for name, each in expected.items())
            (folder / f"{kind}.json").write_text(json.dumps(worst))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
