"""How a GPU's kernels are chosen, tried and given up, with a CPU sent down that path."""

import logging
from functools import partial

import pytest
import torch
from support import kits, sharing, trees
from support.flash import gpu_path
from support.trees import square
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

import vlmpack
from vlmpack.models.attention import row_kernels

pytestmark = pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
sdpa = partial(torch.nn.functional.scaled_dot_product_attention, enable_gqa=True)


def prepared(name):
    return vlmpack.use_packed_attention(kits.model(name))


def batch_of(name, **options):
    return next(iter(sharing.loader(name, **options))).to("cpu")


@pytest.fixture(autouse=True)
def verdicts(caplog):
    with gpu_path() as found, caplog.at_level(logging.WARNING, "vlmpack"):
        yield found


def gradient(model, *batches):
    sum(model(**batch).loss for batch in batches).backward()
    return [each.grad for each in model.parameters()]


def checkpointed(how):
    """TRL's selective checkpointing keeps what attention gives, by the number of the call."""

    def keep_attention(_, operation, *__, **___):
        is_kept = "attention" in str(operation)
        return CheckpointPolicy.MUST_SAVE if is_kept else CheckpointPolicy.PREFER_RECOMPUTE

    model, settings = prepared("text").train(), {"use_reentrant": how == "reentrant"}
    if how == "selective":
        settings["context_fn"] = partial(create_selective_checkpoint_contexts, keep_attention)
    model.gradient_checkpointing_enable(settings)
    return model


def check_gradient(found, passes=1):
    plain = [batch_of("text", share_prefix=False)] * passes
    torch.testing.assert_close(found, gradient(kits.model("text"), *plain), atol=1e-4, rtol=1e-3)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("name", ["qwen2.5-vl", "gemma3"])
@pytest.mark.parametrize("share_prefix", [False, True])
@torch.no_grad()
def test_flex_attention_gives_the_same_logits(name, share_prefix, verdicts, monkeypatch):
    model, batch = prepared(name), batch_of(name, rows=2, share_prefix=share_prefix)
    # It has no backward pass on a CPU, and so fails its trial there.
    monkeypatch.setattr(row_kernels, "_error", lambda *_: 0)
    found = model(**batch).logits
    assert {(case[0], works) for case, works in verdicts.items()} == {(row_kernels.flex, True)}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(row_kernels, "DEVICES", ())
        torch.testing.assert_close(found, model(**batch).logits, atol=1e-4, rtol=0)


def test_flex_attention_stays_compiled_through_many_variants(monkeypatch):
    limits = []

    def flex_attention(query, key, value, **_):  # compiling them would take seconds
        limits.append(torch._dynamo.config.recompile_limit)
        return query + key.sum() + value.sum()

    monkeypatch.setattr(row_kernels, "flex_attention", flex_attention)
    monkeypatch.setattr(row_kernels, "_error", lambda *_: 0)
    prepared("text")(**batch_of("text"))
    assert min(limits) >= 64 > torch._dynamo.config.recompile_limit


@pytest.mark.parametrize("rule", ["causal", "window"])
def test_varlen_is_given_each_branch_with_its_past(rule):
    blocks, generator = trees.blocks(rule, 900, rows=2), torch.Generator().manual_seed(0)
    assert blocks.rows.has_forks and bool(blocks.window) == (rule == "window")
    states = [torch.randn(2, heads, 900, 8, generator=generator).half() for heads in (4, 2, 2)]
    expected = square([each.float() for each in states], blocks, 0.3)
    found = row_kernels.varlen(states, blocks, 0.3).float()
    torch.testing.assert_close(found, expected, atol=3e-3, rtol=0)


@pytest.mark.parametrize("how", ["plain", "selective"])
@pytest.mark.parametrize("is_right", [True, False])
def test_a_kernel_is_used_only_if_it_passes_its_trial(is_right, how, verdicts, monkeypatch, caplog):
    def leaking(states, blocks, scale):
        return sdpa(*states, is_causal=True, scale=scale).transpose(1, 2)

    monkeypatch.setattr(row_kernels, "flex", square if is_right else leaking)
    found = gradient(checkpointed(how), batch_of("text"))
    assert (list(verdicts.values()), "differs by" in caplog.text) == ([is_right], not is_right)
    check_gradient(found)


@pytest.mark.parametrize(("bias", "scale"), [(300, None), (0, 1.0), (torch.nan, None)])
def test_a_right_kernel_passes_whatever_the_models_states_are(bias, scale, verdicts):
    """Qwen2.5's keys have biases in the hundreds, and Gemma 4 does not scale its scores."""
    blocks, generator = trees.blocks("causal", 300), torch.Generator().manual_seed(0)
    query, key, value = (torch.randn(1, n, 300, 128, generator=generator) for n in (4, 2, 2))
    key[..., -8:] += bias
    states = tuple(each.bfloat16() for each in (query, key, value))
    row_kernels.in_one_call(states, blocks, scale, partial(square, blocks=blocks, scale=scale))
    assert [(case[0], works) for case, works in verdicts.items()] == [(row_kernels.varlen, True)]


def test_the_trial_passes_in_an_evaluation_that_comes_first(verdicts):
    with torch.inference_mode():
        prepared("text").bfloat16()(**batch_of("text"))
    assert list(verdicts.values()) == [True]


@pytest.mark.parametrize("how", ["plain", "selective", "reentrant"])
@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_a_kernel_that_fails_on_a_new_shape_changes_nothing(direction, how, monkeypatch, caplog):
    """The first pass is recomputed after the second has failed."""

    def fail(*_):
        raise RuntimeError("no kernel for this shape")

    def flex(states, blocks, scale):
        output = square(states, blocks, scale)
        if blocks.shape[0] > 1 and direction == "forward":
            fail()
        if blocks.shape[0] > 1 and output.requires_grad:
            output.register_hook(fail)
        return output

    monkeypatch.setattr(row_kernels, "flex", flex)
    found = gradient(checkpointed(how), *(batch_of("text", rows=rows) for rows in (1, 2, 2)))
    assert caplog.text.count("no kernel for this shape") == 1
    check_gradient(found, passes=3)


def test_a_lack_of_memory_is_not_held_against_a_kernel(verdicts, monkeypatch):
    def flex(*_, **__):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(row_kernels, "flex", flex)
    with pytest.raises(torch.OutOfMemoryError):
        prepared("text")(**batch_of("text"))
    assert not verdicts


@pytest.mark.parametrize("name", ["qwen2-vl", "qwen3-vl", "glm4v"])
def test_qwens_patches_are_embedded_with_no_conv3d(name, monkeypatch):
    monkeypatch.setattr(row_kernels, "flex", square)
    batch = kits.batch(name)
    expected = gradient(kits.model(name), batch)
    monkeypatch.delattr(torch.nn.functional, "conv3d")
    torch.testing.assert_close(gradient(prepared(name), batch), expected, atol=1e-4, rtol=1e-3)
