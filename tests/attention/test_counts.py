"""What the GPU's path costs, counted on the meta device, from which nothing can be read back."""

import pytest
import torch
from support import kits, sharing, tiny, trees
from support.flash import gpu_path
from torch.distributed.utils import _apply_to_tensors
from torch.nn.attention.flex_attention import create_mask
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import vlmpack
from vlmpack.compat import transformers_is_before
from vlmpack.models.attention import recurrent, row_kernels
from vlmpack.models.attention.adapter import RowsAdapter


class Counter(TorchDispatchMode):
    operations = bytes = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.operations += 1
        if not function.is_view:
            self.bytes += sum(each.nbytes for each in tree_leaves(result) if torch.is_tensor(each))
        return result


@pytest.mark.parametrize("name", ["text", "qwen3.5", "lfm2-vl", "gemma4"])
@pytest.mark.parametrize("share_prefix", [False, True])
def test_a_step_reads_nothing_back_and_is_as_long_for_4_samples_as_for_40(
    name, share_prefix, monkeypatch
):
    monkeypatch.setattr(row_kernels, "DEVICES", ("meta",))
    monkeypatch.setattr(row_kernels, "_usable", {})
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *_: False)  # which knows no "meta"
    monkeypatch.setattr(row_kernels, "_error", lambda *_: 0)
    monkeypatch.setattr(recurrent.BySample, "_how_to_hand_over", lambda *_: False)
    model = vlmpack.use_packed_attention(kits.model(name).train()).to("meta", torch.bfloat16)

    logits = "all" if transformers_is_before(5, 17) else "labels"

    def operations(count):
        story = "Look at the bar chart, and say which of the squares is on the left. " * 3
        made = [{"question": f"{story} {n // 2 % 2}?", "answer": "4"} for n in range(count)]
        data = vlmpack.load(made, kits.processor(name))
        options = {"share_prefix": share_prefix and 2, "loss_reduction": "sample"}
        loader = vlmpack.Loader(data, 20_000, logits=logits, dummy_image=False, **options)
        (batch,) = (each.to("meta") for each in loader)
        assert batch.shares_prefix == share_prefix
        with Counter() as counter:
            outputs = model(**batch)
            vlmpack.sample_losses(outputs, batch)
            vlmpack.scale_loss(outputs, batch).backward()
        model.zero_grad()
        return counter.operations

    operations(4)
    few, many = operations(4), operations(40)
    assert many == few or (name == "gemma4" and many < few)  # whose short rows need more masks
    assert {case[0] for case, works in row_kernels._usable.items() if works} == {row_kernels.varlen}


@pytest.mark.parametrize("rule", trees.RULES)
def test_a_trees_mask_at_32768_tokens_takes_under_100_mb(rule):
    with Counter() as counter:
        blocks = trees.blocks(rule, 32768)
        assert blocks.flex_mask is blocks.flex_mask
    assert counter.bytes < 20e6


@pytest.mark.parametrize("rule", trees.RULES)
@pytest.mark.parametrize("length", [90, 1000, 1536])
def test_tiles_are_skipped_or_left_unmasked_only_where_the_rule_agrees(rule, length):
    blocks = trees.blocks(rule, length, 4)
    assert blocks.is_causal == (rule != "two-way")
    allowed = create_mask(blocks.rule, 4, 1, length, length, "cpu")
    allowed = torch.nn.functional.pad(allowed, (0, -length % 128) * 2)
    tiles = allowed.unflatten(2, (-1, 128)).unflatten(4, (-1, 128)).sum((3, 5))
    mask = blocks.flex_mask
    assert not tiles[mask.to_dense() == 0].any()
    is_listed = torch.arange(tiles.shape[-1]) < mask.full_kv_num_blocks[..., None]
    assert (tiles.gather(3, mask.full_kv_indices.long())[is_listed] == 128 * 128).all()
    if rule == "causal":
        assert mask.to_dense().bool().equal(tiles > 0)


def test_fsdp_does_not_copy_what_holds_a_passs_masks():
    """It rebuilds each layer's arguments, and a copy would make its masks again."""
    blocks = trees.blocks("causal", 90)
    for each in (blocks, blocks.rows, RowsAdapter(blocks.rows)):
        assert _apply_to_tensors(torch.Tensor.bfloat16, {"given": each})["given"] is each


def test_a_mask_is_built_once_a_pass_for_each_kind_of_layer(monkeypatch):
    masks = []

    def flex(states, blocks, scale):
        masks.append(blocks.flex_mask)
        return trees.square(states, blocks, scale)

    monkeypatch.setattr(row_kernels, "flex", flex)
    model = vlmpack.use_packed_attention(kits.model("gemma3").train())
    tiny.enable_checkpointing(model)
    with gpu_path():
        model(**next(iter(sharing.loader("gemma3")))).loss.backward()
    assert len(masks) > 4 and len(set(map(id, masks))) == 2
