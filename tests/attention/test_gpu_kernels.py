"""The GPU's kernels at real models' shapes. A kernel that falls back fails its test.

Without a GPU, those tests that can run on a stand-in for the varlen kernel do, so that they last.
"""

from contextlib import nullcontext

import pytest
import torch
import transformers as tf
from support import kits, sharing, tiny, trees
from support.flash import gpu_path
from torch._dynamo.utils import counters
from torch.nn.attention.flex_attention import create_mask

import vlmpack
from vlmpack.models.attention import row_kernels
from vlmpack.models.tiny import seeded_model

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="needs a CUDA GPU")


@pytest.fixture(autouse=True)
def tried(monkeypatch):
    monkeypatch.setattr(row_kernels, "_usable", found := {})
    with gpu_path() if DEVICE == "cpu" else nullcontext(found) as found:
        yield found


def states_for(blocks, shape, dtype):
    (rows, _, length, _), (heads, key_heads, size) = blocks.shape, shape
    generator = torch.Generator(DEVICE).manual_seed(0)
    how = {"generator": generator, "device": DEVICE, "dtype": dtype}
    return tuple(
        torch.randn(rows, length, count, size, **how).transpose(1, 2).requires_grad_()
        for count in (heads, key_heads, key_heads)
    )


def check_against_a_square(kernel, blocks, shape, dtype):
    states, (rows, _, length, _) = states_for(blocks, shape, dtype), blocks.shape
    mask = create_mask(blocks.rule, rows, 1, length, length, DEVICE)
    wide = [each.double() for each in states]
    expected = torch.nn.functional.scaled_dot_product_attention(*wide, mask, enable_gqa=True)
    results = [
        [output, *torch.autograd.grad(output, states, expected.transpose(1, 2).to(output))]
        for output in (kernel(states, blocks, None), expected.transpose(1, 2))
    ]
    for found, exact in zip(*results, strict=True):
        assert (found - exact).norm() < (0.01 if dtype == torch.bfloat16 else 1e-4) * exact.norm()


@pytest.mark.parametrize("rule", ["causal", "window"])
@pytest.mark.parametrize("shape", [(9, 3, 64), (16, 2, 128), (32, 8, 128), (8, 2, 256)])
def test_varlen_is_exact(rule, shape):
    for length, rows in [(16, 1), (90, 2), (3000, 2)][: 2 if DEVICE == "cpu" else 3]:
        blocks = trees.blocks(rule, length, rows, DEVICE)
        check_against_a_square(row_kernels.varlen, blocks, shape, torch.bfloat16)


@needs_gpu
@pytest.mark.parametrize(
    ("rule", "length", "shape", "dtype"),
    [
        ("causal", 90, (16, 2, 128), torch.bfloat16),
        ("causal", 1500, (9, 3, 64), torch.float32),
        ("window", 1500, (32, 8, 128), torch.bfloat16),
        ("two-way", 1500, (8, 4, 256), torch.bfloat16),
        ("causal", 1500, (8, 1, 512), torch.bfloat16),
    ],
)
def test_flex_is_exact(rule, length, shape, dtype):
    check_against_a_square(row_kernels.flex, trees.blocks(rule, length, 2, DEVICE), shape, dtype)


@needs_gpu
def test_rows_of_any_length_compile_a_few_times():
    torch._dynamo.reset()
    counters.clear()
    for length in (1000, 777, 2048, 300, 4100, 1024, 129, 3333, 90, 128, 16, 5000):
        blocks = trees.blocks("two-way", length, 1, DEVICE)
        states = states_for(blocks, (4, 2, 64), torch.bfloat16)
        row_kernels.flex(states, blocks, None).sum().backward()
    assert 0 < counters["stats"]["unique_graphs"] <= 4


def text_model(kind="Llama", **more):
    sizes = {"hidden_size": 128, "head_dim": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = getattr(tf, f"{kind}Config")(**tiny.text_config(kits.processor("text")) | sizes | more)
    model = seeded_model(getattr(tf, f"{kind}ForCausalLM"), config, gain=1.0)
    return vlmpack.use_packed_attention(model.to(DEVICE).train())


def gradient(model, batches, total, *, autocast=False):
    model.zero_grad()
    for batch in batches:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
            loss = model(**batch.to(DEVICE)).loss
        (loss * batch.num_label_tokens / total).backward()
    return torch.cat([each.grad.flatten() for each in model.parameters()])


def check_gradients_in_bfloat16(model, batch, exact=None):
    """As near to float32's as those of the samples alone in bfloat16 are."""
    data, total = sharing.dataset("text"), batch.num_label_tokens
    alone = [data.sample(each) for row in batch.sample_ids for each in row]
    stock = exact or type(model)(type(model.config).from_dict(model.config.to_dict())).to(DEVICE)
    stock.load_state_dict(model.state_dict())
    expected, rounded = (gradient(stock, alone, total, autocast=on) for on in (False, True))
    found = gradient(model, [batch], total, autocast=True)
    assert (found - expected).norm() < 2 * (rounded - expected).norm()


@pytest.mark.parametrize("share_prefix", [False, True])
@pytest.mark.parametrize("kind", ["Llama", "Mistral"])
def test_a_step_takes_one_call_a_layer_and_never_waits_for_the_gpu(kind, share_prefix, tried):
    model = text_model(kind, sliding_window=9)
    tiny.enable_checkpointing(model)
    (batch,) = sharing.loader("text", share_prefix=share_prefix, logits="labels")
    with torch.inference_mode(), torch.autocast(DEVICE, torch.bfloat16):
        model(**batch.to(DEVICE))  # as Lightning evaluates first
    check_gradients_in_bfloat16(model, batch)
    assert [(case[0], works) for case, works in tried.items()] == [(row_kernels.varlen, True)]
    (batch,) = sharing.loader("text", share_prefix=share_prefix, loss_reduction="sample")
    set_waiting = torch.cuda.set_sync_debug_mode if DEVICE == "cuda" else lambda _: None
    set_waiting("error")
    try:
        batch = batch.to(DEVICE)
        with torch.autocast(DEVICE, torch.bfloat16):
            outputs = model(**batch)
        vlmpack.LossLog().add(outputs, batch)
        vlmpack.scale_loss(outputs, batch).backward()
    finally:
        set_waiting("default")


@needs_gpu
def test_flex_passes_its_trial_in_an_evaluation_that_comes_first(tried):
    model, (batch,) = text_model(), sharing.loader("text")
    with torch.inference_mode():
        model(**batch.to(DEVICE))
    assert [(case[0], works) for case, works in tried.items()] == [(row_kernels.flex, True)]


@needs_gpu
def test_the_delta_rules_kernel_takes_all_samples_at_once(tried):
    pytest.importorskip("fla", reason="needs flash-linear-attention")
    heads = {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
    heads |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    model = text_model(
        "Qwen3Next", layer_types=["linear_attention", "full_attention"], **heads, num_experts=0
    )
    check_gradients_in_bfloat16(model, *sharing.loader("text"))
    assert any(case[0] == "the kernel of" for case in tried) and all(tried.values())


@pytest.mark.parametrize("share_prefix", [False, True])
@needs_gpu
def test_ligers_kernels_give_the_same_gradients(share_prefix):
    liger = pytest.importorskip("liger_kernel.transformers", reason="needs liger-kernel")
    model, exact = text_model(), text_model()
    stock = dict(vars(tf.models.llama.modeling_llama))
    liger.apply_liger_kernel_to_llama(model=model, rope=False)
    try:
        (batch,) = sharing.loader("text", share_prefix=share_prefix, logits="labels")
        check_gradients_in_bfloat16(model, batch, exact)
        (batch,) = sharing.loader("text", share_prefix=share_prefix, loss_reduction="sample")
        with pytest.raises(vlmpack.SettingsError, match="loss weights"):
            model(**batch.to(DEVICE)).loss.backward()
    finally:
        vars(tf.models.llama.modeling_llama).update(stock)
