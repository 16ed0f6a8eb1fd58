"""The same promises on a GPU."""

import pytest
import torch
from support import kits, sharing, tiny
from transformers.utils import is_flash_attn_2_available

import vlmpack

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.mark.parametrize("name", tiny.FAMILIES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_packed_equals_alone_with_either_attention(name, dtype):
    model = kits.model(name).to("cuda", dtype)
    assert vlmpack.verify(model, kits.loader(name, 2))
    assert vlmpack.verify(vlmpack.use_packed_attention(model), kits.loader(name, 2))


@pytest.mark.parametrize("name", ["idefics3", "qwen2.5-vl", "gemma3"])
def test_gradients_in_bfloat16_are_as_close_to_float32_as_the_dense_masks(name):
    def gradient(model, dtype):
        batch = kits.batch(name, 2).to("cuda", dtype)
        model.to("cuda", dtype).train()(**batch).loss.backward()
        return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])

    exact = gradient(kits.model(name), torch.float32)
    dense = gradient(kits.model(name), torch.bfloat16)
    packed = gradient(vlmpack.use_packed_attention(kits.model(name)), torch.bfloat16)
    assert (packed - exact).norm() < 3 * (dense - exact).norm()


def test_it_works_under_compile():
    dense, batch = kits.model("text").cuda(), kits.batch("text", 2).to("cuda")
    compiled = torch.compile(vlmpack.use_packed_attention(kits.model("text").cuda()))
    torch.testing.assert_close(compiled(**batch).logits, dense(**batch).logits, atol=1e-3, rtol=0)


@pytest.mark.skipif(not is_flash_attn_2_available(), reason="needs flash-attn")
@pytest.mark.parametrize("name", [name for name in tiny.FAMILIES if name not in tiny.TWO_WAY])
@pytest.mark.parametrize(
    ("rows", "options"), [(1, {}), (2, {}), (2, {"varlen": False}), (2, {"padding": "none"})]
)
def test_flash_attention_keeps_samples_apart(name, rows, options):
    model = kits.model(name).to("cuda", torch.bfloat16)
    model.set_attn_implementation("flash_attention_2")
    assert vlmpack.verify(model, kits.loader(name, rows, **options))


@pytest.mark.parametrize("name", ["idefics3", "qwen2.5-vl", "llava-next"])
def test_uint8_batches_are_pinned_and_normalised_on_the_device(name):
    small, floats = kits.batch(name, uint8=True), kits.batch(name)
    assert small["pixel_values"].dtype == torch.uint8
    assert all(value.is_pinned() for value in small.values() if torch.is_tensor(value))
    moved = small.to("cuda")["pixel_values"]
    assert moved.is_cuda
    torch.testing.assert_close(moved.cpu(), floats["pixel_values"])
    assert vlmpack.verify(kits.model(name).cuda(), kits.loader(name, uint8=True))


@pytest.mark.parametrize("name", ["text", "idefics3", "qwen2.5-vl", "gemma3"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_shared_prefixes_equal_alone(name, dtype):
    model = vlmpack.use_packed_attention(kits.model(name).to("cuda", dtype))
    assert vlmpack.verify(model, sharing.loader(name, 2, logits="labels"))
