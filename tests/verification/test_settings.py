"""`verify` works wherever a training script would call it, and leaves no trace there."""

import json
import random

import numpy as np
import pytest
import torch
from PIL import ImageOps
from support import data as tiny, kits, pairs, processes

import vlmpack
from vlmpack.data.epoch_plan import EpochPlan


def loader_of(records, name, **options):
    return vlmpack.Loader(vlmpack.load(records, kits.processor(name), **options), 400)


def test_modes_position_and_random_state_are_left_alone():
    def random_state():
        numpy_state = np.random.get_state()[1].tolist()  # noqa: NPY002
        return random.getstate(), numpy_state, torch.get_rng_state().tolist()

    def drawing(batch):
        random.random(), np.random.rand(), torch.rand(1)  # noqa: NPY002
        return batch

    model = kits.model("qwen2-vl").train()
    model.model.visual.eval()
    for layer in model.model.language_model.layers:
        layer.self_attn.attention_dropout = 0.5
    loader = kits.loader("qwen2-vl", max_tokens=220, num_workers=1)
    expected = [batch.sample_ids for batch in loader]
    running = iter(loader)
    seen = [next(running).sample_ids]

    def state():
        modes = [(module.training, len(module._forward_hooks)) for module in model.modules()]
        return modes, model.model.rope_deltas, loader.state_dict(), random_state()

    before = state()
    assert vlmpack.verify(model, loader, prepare=drawing)
    assert state() == before
    assert all(weight.grad is None for weight in model.parameters())
    assert len(expected) > 1
    assert seen + [batch.sample_ids for batch in running] == expected


def test_an_accelerators_count_of_batches_is_left_alone():
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True)
    accelerator.step = 3
    loader = vlmpack.AcceleratedLoader(accelerator, kits.data("text"), 400)
    assert vlmpack.verify(kits.model("text"), loader)
    assert accelerator.step == 3


def test_a_restored_position_is_kept_even_at_the_end_of_an_epoch():
    finished, loader = kits.loader("text"), kits.loader("text")
    list(finished)
    loader.load_state_dict(finished.state_dict())
    assert vlmpack.verify(kits.model("text"), loader)
    assert loader.remaining == 0


@pytest.mark.parametrize("name", ["idefics3", "qwen3-vl", "llava-onevision"])
def test_uint8_pixels_filler_rows_and_padding_free_batches_pass(name, monkeypatch):
    assert vlmpack.verify(kits.model(name), kits.loader(name, 2, padding="none", uint8=True))
    loader, rows = kits.loader(name, uint8=True, varlen=True), [[0, 1], [], [2, 3]]
    monkeypatch.setattr(EpochPlan, "rows", lambda *_: [[[i] for i in row] for row in rows])
    result = vlmpack.verify(kits.model(name), loader)
    assert result, result
    assert result.measurements[0].sample_ids == rows


@pytest.mark.parametrize("name", ["idefics3", "qwen2.5-vl", "gemma3"])
def test_a_batch_with_a_dummy_image_passes(name, monkeypatch):
    loader = kits.loader(name)
    monkeypatch.setattr(EpochPlan, "rows", lambda *_: [[[1], [3]]])
    assert "pixel_values" in next(iter(loader))
    result = vlmpack.verify(kits.model(name), loader)
    assert result, result
    assert result.measurements[0].sample_ids == [[1, 3]]


def test_a_transform_is_left_out_and_said_so():
    loader = kits.loader("llava", transform=lambda image, _: ImageOps.invert(image))
    result = vlmpack.verify(kits.model("llava"), loader)
    assert result
    assert "transform was left out" in str(result)


@pytest.mark.parametrize("train_on", ["last", "all"])
def test_other_choices_of_labels_pass(train_on):
    assert vlmpack.verify(
        kits.model("llava"), loader_of(kits.records(), "llava", train_on=train_on)
    )


def test_samples_that_the_processor_cannot_make_are_compared_without_it():
    turn = {"user": "What is <|im_end|>?", "assistant": "A red square."}
    records = [{"images": [], "texts": texts} for texts in ([turn], [{**turn, "user": "?"}] * 6)]
    with pytest.warns(vlmpack.VlmpackWarning, match="divided"):
        loader = loader_of(records, "text", overlong="divide", max_tokens=100)
    result = vlmpack.verify(kits.model("text"), loader)
    assert result, result
    assert "cut or divided" in str(result)
    assert "spells a control token" in str(result)


class Custom(torch.nn.Module):
    """Takes square images and shifted labels, and returns a tuple."""

    def __init__(self, image_token_id):
        super().__init__()
        self.image_token_id, self.text = image_token_id, kits.model("text")
        self.text.resize_token_embeddings(image_token_id + 1, mean_resizing=False)

    def forward(self, input_ids, position_ids, pixel_values=None, labels=None, use_cache=False):
        embeddings = self.text.get_input_embeddings()(input_ids)
        if pixel_values is not None:
            embeddings[input_ids == self.image_token_id] = pixel_values.reshape(-1, 32)
        logits = self.text(inputs_embeds=embeddings, position_ids=position_ids, use_cache=False)[0]
        if labels is None:
            return logits, None
        return logits, torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


@pytest.mark.parametrize(("shift_labels", "faults"), [(True, ()), (False, ("labels",))])
def test_a_custom_model_is_verified_too(shift_labels, faults):
    processor = vlmpack.FixedImageProcessor(kits.processor("text"), 8, 6, shift_labels)
    data = vlmpack.load(kits.records(), processor)
    result = vlmpack.verify(Custom(data.family.image_token_id), vlmpack.Loader(data, 700))
    assert result.faults == faults, result


@pytest.mark.parametrize("lenient", [False, True])
def test_a_wrapper_that_passes_on_only_the_usual_arguments_passes(lenient):
    class Wrapper(torch.nn.Module):
        def forward(self, input_ids, position_ids=None, pixel_values=None, **others):
            if not lenient and "mm_encoder_outputs" in others:
                raise TypeError("unexpected keyword")
            return self.inner(input_ids, pixel_values, position_ids=position_ids, use_cache=False)

    model = Wrapper()
    model.inner = kits.model("llava")
    result = vlmpack.verify(model, kits.loader("llava"))
    assert result, result


def test_lora_passes_and_prompt_tuning_leaks():
    peft = pytest.importorskip("peft")
    lora = peft.LoraConfig(target_modules=["q_proj"], lora_dropout=0.5, init_lora_weights=False)
    model = vlmpack.use_packed_attention(peft.get_peft_model(kits.model("qwen2.5-vl"), lora))
    result = vlmpack.verify(torch.compile(model.train()), kits.loader("qwen2.5-vl"))
    assert result, result
    assert result.attention == "vlmpack_sdpa"

    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    with pytest.warns(UserWarning, match="Position ids"):
        result = vlmpack.verify(
            peft.get_peft_model(kits.model("text"), prompt), kits.loader("text")
        )
    assert "leak" in result.faults


def test_an_offset_that_rotary_attention_cannot_see_passes():
    def far_out(batch):
        return {**batch, "position_ids": batch["position_ids"] + 60_000}

    result = vlmpack.verify(kits.model("text"), kits.loader("text"), prepare=far_out)
    assert result, result
    assert result.measurements[0].difference > 1e-4


def test_autocast_widens_the_tolerance():
    with torch.autocast("cpu", torch.bfloat16):
        result = vlmpack.verify(kits.model("gemma3"), kits.loader("gemma3"))
    assert result, result
    assert result.dtype == "bfloat16"


def test_mistakes_are_refused_with_a_remedy():
    model, loader = kits.model("text"), kits.loader("text")
    for arguments, options, words in [
        ((model, list(loader)), {}, "needs a vlmpack.Loader"),
        (("name", loader), {}, "torch.nn.Module"),
        ((model.model, loader), {}, "language-model head"),
        ((model, loader), {"batches": 0}, "1 or more"),
        ((model, loader), {"tolerance": float("nan")}, "above 0"),
        ((model, loader), {"prepare": lambda batch: None}, "prepare must return"),
    ]:
        with pytest.raises(vlmpack.SettingsError, match=words):
            vlmpack.verify(*arguments, **options)
    with pytest.raises(vlmpack.UnsupportedModelError, match="processor that belongs"):
        vlmpack.verify(kits.model("llava"), kits.loader("internvl"))


ONE_RANK = """
import json, sys
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
import vlmpack
from support import data

dist.init_process_group("gloo")
model = DistributedDataParallel(vlmpack.use_packed_attention(data.model()))
sharded = vlmpack.use_packed_attention(data.model())
fully_shard(sharded, mesh=init_device_mesh("cpu", (2,)))
loader = vlmpack.Loader(data.dataset(12), 512, num_workers=0)
if dist.get_rank() == 1:
    found = vlmpack.verify(model, loader, batches=1).to_dict()
    try:
        vlmpack.verify(sharded, loader)
    except vlmpack.SettingsError as error:
        found["sharded"] = str(error)
batch = next(iter(loader))
losses = [each(**batch).loss for each in (model, sharded)]
for loss in losses:
    loss.backward()
if dist.get_rank() == 1:
    json.dump(found | {"losses": [loss.item() for loss in losses]}, open(sys.argv[1], "w"))
dist.barrier()  # a gloo thread that is still at work when Python ends aborts the process
dist.destroy_process_group()
"""


def test_one_rank_verifies_alone_and_training_goes_on(tmp_path):
    (tmp_path / "job.py").write_text(ONE_RANK)
    processes.torchrun(2, tmp_path / "job.py", tmp_path / "found.json", timeout=240)
    found = json.loads((tmp_path / "found.json").read_text())
    assert found["passed"], found
    assert "before FSDP" in found["sharded"]
    assert found["losses"][0] == pytest.approx(found["losses"][1])


def test_pairs_that_each_have_a_row_are_verified():
    loader = vlmpack.Loader(pairs.data(2), 800, strategy="by-length")
    result = vlmpack.verify(vlmpack.use_packed_attention(tiny.model()), loader)
    assert result, result
