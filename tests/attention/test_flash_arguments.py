"""What transformers hands to FlashAttention's kernels when it is given our batches."""

import pytest
import torch
import transformers
from support import kits, tiny
from support.flash import use_imitated_flash

import vlmpack

pytestmark = [
    pytest.mark.skipif(transformers.__version__ == "5.6.0", reason="its FlashAttention raises"),
]
NO_FLASH = {*tiny.TWO_WAY, "qwen4"}
LAYOUTS = [
    (1, {"varlen": False}),
    (1, {"varlen": True}),
    (2, {}),
    (2, {"varlen": False}),
    (2, {"padding": "none"}),
]


@pytest.mark.parametrize("name", [name for name in tiny.FAMILIES if name not in NO_FLASH])
@torch.no_grad()
def test_flash_attention_gets_every_boundary(name, monkeypatch):
    dense = kits.model(name)
    flash = use_imitated_flash(kits.model(name), monkeypatch)
    for rows, options in LAYOUTS:
        batch = kits.batch(name, rows, **options)
        torch.testing.assert_close(flash(**batch).logits, dense(**batch).logits, atol=1e-4, rtol=0)


def test_several_rows_are_kept_apart_by_default(monkeypatch):
    model = use_imitated_flash(kits.model("idefics3"), monkeypatch)
    assert "cu_seq_lens_q" in kits.batch("idefics3", 2)
    assert vlmpack.verify(model, kits.loader("idefics3", 2)).faults == ()


@pytest.mark.parametrize("name", ["llava", "qwen2.5-vl"])
@pytest.mark.parametrize("varlen", [None, False])
@torch.no_grad()
def test_a_model_that_the_loader_was_given_keeps_it(name, varlen, monkeypatch):
    model = use_imitated_flash(kits.model(name), monkeypatch)
    batch = kits.batch(name, 2, model=model, varlen=varlen, logits="all").to("cpu")
    assert model.config.get_text_config()._attn_implementation == "flash_attention_2"
    expected = kits.model(name)(**batch).logits
    torch.testing.assert_close(model(**batch).logits, expected, atol=1e-4, rtol=0)


def test_verify_finds_that_several_rows_leak_if_their_boundaries_are_dropped(monkeypatch):
    model = use_imitated_flash(kits.model("idefics3"), monkeypatch)
    result = vlmpack.verify(
        model,
        kits.loader("idefics3", 2, varlen=False),
        prepare=lambda batch: {name: batch[name] for name in batch if name != "packed_rows"},
    )
    assert result.faults == ("leak",)
    assert "needs the batch's packed_rows" in str(result)


@pytest.mark.parametrize("name", sorted(tiny.TWO_WAY))
@torch.no_grad()
def test_it_gives_way_to_two_way_attention(name, monkeypatch):
    model = use_imitated_flash(kits.model(name), monkeypatch, vision=name == "gemma3")
    batch = kits.batch(name, model=model, share_prefix=False, logits="all").to("cpu")
    expected = kits.model(name)(**batch).logits
    torch.testing.assert_close(model(**batch).logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("options", [{}, {"strategy": "pad"}])
def test_gemma3_stops_with_it_where_the_loader_has_no_model(options, monkeypatch):
    model = use_imitated_flash(kits.model("gemma3"), monkeypatch)
    stops = (ValueError, vlmpack.UnsupportedModelError)  # the first is transformers' own
    with pytest.raises(stops, match=r"cannot handle mask overlays|attends both ways"):
        model(**kits.batch("gemma3", **options))
