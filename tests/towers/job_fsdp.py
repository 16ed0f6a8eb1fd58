"""Two ranks under FSDP2, one of which hits while the other misses. Run by torchrun."""

import shutil

import torch
import torch.distributed as dist
from support import data as tiny, kits, towers
from torch.distributed.fsdp import fully_shard

import vlmpack
from vlmpack.cache import cache_folder

dist.init_process_group("gloo")
data = vlmpack.load(tiny.records(6, images=(1,)), kits.processor("idefics3"))
alone, model = (towers.freeze(kits.model("idefics3").train()) for _ in range(2))
model.gradient_checkpointing_enable()
model.enable_input_require_grads()
for layer in (*model.model.vision_model.encoder.layers, *model.model.text_model.layers):
    fully_shard(layer)
fully_shard(model)


def loader_for(data, **options):
    return vlmpack.Loader(data, 512, model=model, num_workers=0, samples_per_step=6, **options)


def decoded_by_rank(loader, between=lambda: None):
    with towers.watching() as seen:
        batches = list(loader)
        between()
        found = towers.gradients_of(model, batches)
    found = {name: each.full_tensor() for name, each in found.items()}
    towers.assert_equal(found, towers.gradients_alone(alone, loader.data))
    dist.all_gather_object(counts := [None, None], seen.decoded)
    return counts


def reload():
    for each in (model, alone):
        each.load_state_dict({name: 1.2 * weight for name, weight in each.state_dict().items()})


def evaluate():
    with torch.no_grad():  # which leaves the root's weights whole
        for batch in loader_for(data.select(first)):
            model(**batch)
    dist.barrier()


ranks = [loader_for(data, rank=rank, world_size=2) for rank in range(2)]
first, second = ([i for b in each.peek(each.options) for i in b.sample_ids[0]] for each in ranks)
evaluate()
assert decoded_by_rank(loader_for(data)) == [0, len(second)]
assert decoded_by_rank(loader_for(data, seed=1)) == [0, 0]  # each reads what the other wrote
assert sum(decoded_by_rank(loader_for(data), reload)) == 6
assert sum(decoded_by_rank(loader_for(data))) == 6
assert decoded_by_rank(loader_for(data)) == [0, 0]
if dist.get_rank() == 0:
    shutil.rmtree(cache_folder("towers"))
dist.barrier()
assert sum(decoded_by_rank(loader_for(data))) == 6
dist.destroy_process_group()
