"""Two ranks with unequal rollouts get the gradient of one process, under DDP and FSDP."""

import peft
import torch
import torch.distributed as dist
from support import kits, rollouts
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.parallel import DistributedDataParallel

import vlmpack

NAME = "idefics3-untiled"


def fsdp2(model, *, parts=True):
    how = {"mesh": init_device_mesh("cpu", (2,)), "reshard_after_forward": True}
    for part in [
        *model.model.text_model.layers,
        *[model.model.vision_model, model.lm_head] * parts,
    ]:
        fully_shard(part, **how)
    return fully_shard(model, **how)


def fsdp1(model):
    layers = ModuleWrapPolicy({type(model.model.text_model.layers[0])})
    how = {"use_orig_params": True, "device_id": torch.device("cpu"), "auto_wrap_policy": layers}
    return FullyShardedDataParallel(model, **how)


def with_lora():
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules=["q_proj", "lm_head"], init_lora_weights=False)
    return peft.get_peft_model(kits.model(NAME), config)


def whole_gradients(model, wrapped):
    if isinstance(wrapped, FullyShardedDataParallel):
        with FullyShardedDataParallel.summon_full_params(wrapped, with_grads=True):
            named = model.named_parameters()
            return {n.replace("_fsdp_wrapped_module.", ""): p.grad.clone() for n, p in named}
    found = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
    return {name: getattr(grad, "full_tensor", grad.clone)() for name, grad in found.items()}


def check(make, wrap, episodes, cut):
    """The second rank has those from `cut` on."""
    processor, model = kits.processor(NAME), make().train()
    values, gradients = rollouts.expected_of(model, episodes)
    wrapped, offset = wrap(model), cut * dist.get_rank()
    own = [each.rollout() for each in (episodes[cut:] if offset else episodes[:cut])]
    length = max(len(each.ids) for each in episodes)
    batches = vlmpack.pack_rollouts(own, processor, model=wrapped, max_tokens=length)
    counts = [None, None]
    dist.all_gather_object(counts, len(batches))
    assert counts[0] == counts[1] > 2
    assert sum(any(batch.sample_ids) for batch in batches) == min(len(own), len(batches))
    assert batches[0].num_samples == len(episodes) and batches[0].world_size == 2
    with torch.no_grad():
        old = batches.logprobs(wrapped, temperature=0.7)
    found = rollouts.trained(wrapped, batches, offset=offset)
    expected = {at: values[at] for at in range(offset, offset + len(own))}
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)
    torch.testing.assert_close(
        list(old), [each for each, _ in expected.values()], atol=2e-4, rtol=0
    )
    for name, mean in whole_gradients(model, wrapped).items():
        torch.testing.assert_close(2 * mean, gradients.get(name, 0 * mean), atol=1e-4, rtol=2e-3)


def check_generation():
    """One rank's answers end long before the other's."""
    processor, model = kits.processor(NAME), kits.model(NAME)
    start = rollouts.prompt(processor, [rollouts.picture(70, 31), "What?"])
    how = {"max_new_tokens": 2 + 5 * dist.get_rank(), "eos_token_id": None}
    expected = model.generate(**start.arguments, **how).tolist()
    found = vlmpack.generate_shared(fsdp2(model), [start.rollout()] * 2, processor, **how)
    assert found.tolist() == expected * 2


def main():
    dist.init_process_group("gloo")
    processor = kits.processor(NAME)
    episodes = [e._replace(raw={"processed": e.inputs}) for e in rollouts.episodes(processor)]
    last = len(episodes) - 1  # which has no image
    text = rollouts.prompt(processor, "What is 2 + 2?")
    one_tree = episodes + [text.then([20 + at]) for at in range(12)]

    def plain():
        return kits.model(NAME)

    check(plain, DistributedDataParallel, episodes, last)
    check(plain, DistributedDataParallel, one_tree, len(episodes))
    check(with_lora, DistributedDataParallel, episodes, len(episodes))
    check(plain, lambda m: DistributedDataParallel(m, find_unused_parameters=True), episodes, last)
    check(plain, fsdp2, episodes, last)
    check(plain, lambda model: fsdp2(model, parts=False), episodes, last)
    check(plain, fsdp1, episodes, last)
    check_generation()
    print("all equal")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
