"""Attention over shared prefixes: its cost, its kernels and its refusals."""

import logging

import pytest
import torch
from peft import LoraConfig, get_peft_model
from support import kits, sharing, tiny, trees
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_mask
from torch.utils.flop_counter import FlopCounterMode

import vlmpack
from vlmpack.models.attention import row_kernels


def prepared(name):
    return vlmpack.use_packed_attention(kits.model(name))


def batch_of(name, **options):
    return next(iter(sharing.loader(name, **options))).to("cpu")


@pytest.mark.parametrize("name", ["text", "idefics3"])
def test_attention_costs_no_more_than_unshared(name):
    def flops(share_prefix):
        batch, model = batch_of(name, share_prefix=share_prefix), prepared(name)
        with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
            model(**batch)
        return counter.get_flop_counts()["Global"][torch.ops.aten.bmm]

    assert flops(True) <= flops(False)


def test_it_follows_a_tree_through_an_adapter_wrapped_before_or_after():
    lora = LoraConfig(target_modules=["q_proj"], task_type="CAUSAL_LM")
    expected = kits.model("idefics3")(**batch_of("idefics3", share_prefix=False)).loss
    for model in (
        get_peft_model(prepared("idefics3"), lora),
        vlmpack.use_packed_attention(get_peft_model(kits.model("idefics3"), lora)),
    ):
        torch.testing.assert_close(model(**batch_of("idefics3")).loss, expected)


def test_another_attention_cannot_take_a_tree():
    model = prepared("text")
    model.set_attn_implementation("sdpa")
    with pytest.raises(vlmpack.UnsupportedModelError, match="shares prefixes"):
        model(**batch_of("text"))


def test_verify_names_the_missing_line_and_finds_a_tree_that_was_lost():
    result = vlmpack.verify(kits.model("idefics3"), sharing.loader("idefics3"))
    assert "use_packed_attention" in result.findings[0].remedy

    def plain(batch):
        positions = torch.tensor(batch["position_ids"].tolist())
        return {**batch, "position_ids": positions, "packed_rows": None}

    assert not vlmpack.verify(prepared("idefics3"), sharing.loader("idefics3"), prepare=plain)


@pytest.fixture
def kernels_on_the_cpu(monkeypatch):
    monkeypatch.setattr(row_kernels, "DEVICES", ("cpu",))
    monkeypatch.setattr(row_kernels, "_usable", {})


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("name", ["qwen2.5-vl", "gemma3"])
@pytest.mark.parametrize("share_prefix", [False, True])
def test_flex_attention_gives_the_same_logits(name, share_prefix, kernels_on_the_cpu, monkeypatch):
    model, batch = prepared(name), batch_of(name, rows=2, share_prefix=share_prefix)
    with torch.no_grad():
        # It has no backward pass on a CPU, and so fails its trial there.
        monkeypatch.setattr(row_kernels, "_error", lambda *_: 0)
        found = model(**batch).logits
        assert {case[0] for case in row_kernels._usable} == {row_kernels.flex}
        monkeypatch.setattr(row_kernels, "DEVICES", ())
        torch.testing.assert_close(found, model(**batch).logits, atol=1e-4, rtol=0)


def test_flex_attention_stays_compiled_through_many_variants(kernels_on_the_cpu, monkeypatch):
    limits = []

    def flex_attention(query, *_, **__):  # compiling them would take seconds
        limits.append(torch._dynamo.config.recompile_limit)
        return query

    monkeypatch.setattr(row_kernels, "flex_attention", flex_attention)
    monkeypatch.setattr(row_kernels, "_error", lambda *_: 0)
    prepared("text")(**batch_of("text"))
    assert min(limits) >= 64 > torch._dynamo.config.recompile_limit


@pytest.mark.parametrize("is_right", [True, False])
def test_a_kernel_is_used_only_if_it_passes_its_trial(
    is_right, kernels_on_the_cpu, monkeypatch, caplog
):
    calls = []

    def flex(states, blocks, scale):
        calls.append(1)
        places = torch.arange(states[0].shape[2])
        mask = blocks.rule(0, 0, places[:, None], places) if is_right else places[:, None] >= places
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(*states, mask, scale=scale, enable_gqa=True).transpose(1, 2)

    monkeypatch.setattr(row_kernels, "flex", flex)
    model = prepared("text").train()
    tiny.enable_checkpointing(model)
    with caplog.at_level(logging.WARNING, "vlmpack"):
        loss = model(**batch_of("text")).loss
        loss.backward()
    assert (len(calls) > 1, "differs by" in caplog.text) == (is_right, not is_right)
    expected = kits.model("text")(**batch_of("text", share_prefix=False)).loss
    torch.testing.assert_close(loss, expected)


def test_replacing_flash_attention_is_warned_of():
    model = kits.model("text")
    model.config._attn_implementation_internal = "flash_attention_2"
    with pytest.warns(vlmpack.VlmpackWarning, match="replaces the flash_attention_2"):
        vlmpack.use_packed_attention(model)


@pytest.mark.parametrize("rule", ["causal", "window"])
@pytest.mark.parametrize("takes_groups", [False, True])
def test_varlen_is_given_each_branch_with_its_past(rule, takes_groups, monkeypatch):
    """Plain PyTorch stands in for FlashAttention, which lines queries up with the last keys."""
    module = pytest.importorskip("torch.nn.attention.varlen")
    attend = torch.nn.functional.scaled_dot_product_attention

    def varlen_attn(query, key, value, starts, key_starts, *_, window_size, **how):
        sizes = [each.diff().tolist() for each in (starts, key_starts, key_starts)]
        outputs = []
        for states in zip(*map(torch.split, (query, key, value), sizes), strict=True):
            keys = torch.arange(len(states[1]))
            back = keys[-len(states[0]) :, None] - keys
            mask = (back >= 0) & ((back <= window_size[0]) | (window_size[0] < 0))
            outputs.append(attend(*(each.transpose(0, 1) for each in states), mask, **how))
        return torch.cat(outputs, 1).transpose(0, 1)

    monkeypatch.setattr(module, "varlen_attn", varlen_attn)
    monkeypatch.setattr(row_kernels, "varlen_takes_grouped_queries", lambda: takes_groups)
    blocks, generator = trees.blocks(rule, 900, rows=2), torch.Generator().manual_seed(0)
    assert blocks.rows.has_forks and bool(blocks.window) == (rule == "window")
    states = tuple(torch.randn(2, heads, 900, 8, generator=generator) for heads in (4, 2, 2))
    expected = attend(*states, create_mask(blocks.rule, 2, 1, 900, 900, "cpu"), enable_gqa=True)
    torch.testing.assert_close(row_kernels.varlen(states, blocks, None), expected.transpose(1, 2))


def test_a_kernel_that_fails_later_is_dropped_and_a_lack_of_memory_is_not(
    kernels_on_the_cpu, monkeypatch, caplog
):
    failures = [RuntimeError("no kernel for this shape"), torch.OutOfMemoryError()]

    def flex(*_):
        raise failures.pop()

    model, batch = prepared("text"), batch_of("text")
    monkeypatch.setattr(row_kernels, "flex", flex)
    monkeypatch.setattr(row_kernels, "_error", lambda *_: 0)
    with pytest.raises(torch.OutOfMemoryError):
        model(**batch)
    assert all(row_kernels._usable.values())
    with caplog.at_level(logging.WARNING, "vlmpack"):
        found = model(**batch).loss
    assert caplog.text.count("no kernel for this shape") == 1
    torch.testing.assert_close(
        found, kits.model("text")(**batch_of("text", share_prefix=False)).loss
    )
