"""Attention over shared prefixes: its cost, its kernels and its refusals."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from support import kits, sharing
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import vlmpack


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
