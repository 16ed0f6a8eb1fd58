"""What transformers hands to FlashAttention's kernels when it is given our batches."""

import pytest
import torch
import transformers
from support import kits, tiny
from support.flash import use_imitated_flash

import vlmpack
from vlmpack.compat import transformers_is_before

pytestmark = [
    pytest.mark.filterwarnings("ignore::vlmpack.errors.VlmpackWarning"),
    pytest.mark.skipif(transformers.__version__ == "5.6.0", reason="its FlashAttention raises"),
]
NO_FLASH = {*tiny.TWO_WAY, "qwen4"}
LAYOUTS = [
    (1, {"varlen": False}),
    (1, {"varlen": True}),
    (2, {}),
    (2, {"padding": "none"}),
]


@pytest.mark.parametrize("name", [name for name in tiny.FAMILIES if name not in NO_FLASH])
@torch.no_grad()
def test_flash_attention_gets_every_boundary(name, monkeypatch):
    dense = kits.model(name)
    flash = use_imitated_flash(kits.model(name), monkeypatch, vision=name != "llava")
    for rows, options in LAYOUTS:
        batch = kits.batch(name, rows, **options)
        torch.testing.assert_close(flash(**batch).logits, dense(**batch).logits, atol=1e-4, rtol=0)


def test_several_rows_are_kept_apart_by_default(monkeypatch):
    model = use_imitated_flash(kits.model("idefics3"), monkeypatch)
    assert "cu_seq_lens_q" in kits.batch("idefics3", 2)
    assert vlmpack.verify(model, kits.loader("idefics3", 2)).faults == ()


def test_verify_finds_that_several_rows_leak_without_varlen(monkeypatch):
    model = use_imitated_flash(kits.model("idefics3"), monkeypatch)
    result = vlmpack.verify(model, kits.loader("idefics3", 2, varlen=False))
    assert result.faults == ("leak",)
    assert "varlen=True" in str(result)


@pytest.mark.skipif(transformers_is_before(5, 27), reason="LLaVA keeps them from its tower")
def test_verify_finds_that_llava_gives_the_texts_boundaries_to_its_vision_tower(monkeypatch):
    model = use_imitated_flash(kits.model("llava"), monkeypatch)
    result = vlmpack.verify(model, kits.loader("llava", varlen=True))
    assert not result
    assert '"vision_config": "sdpa"' in str(result)


def test_gemma3_refuses_flash_attention_as_it_would_lose_two_way_images(monkeypatch):
    model = use_imitated_flash(kits.model("gemma3"), monkeypatch)
    if transformers_is_before(5, 27):  # it loses them, alone too, but samples must stay apart
        assert vlmpack.verify(model, kits.loader("gemma3", varlen=False)).faults == ()
        return
    with pytest.raises(ValueError, match="cannot handle mask overlays"):
        model(**kits.batch("gemma3"))
