"""An image goes to the device as one byte for each value, wherever that is exact."""

from copy import copy

import pytest
import torch
from support import kits, tiny
from torch.utils._python_dispatch import TorchDispatchMode

import vlmpack
from vlmpack.loading import model_setup


class Sent(TorchDispatchMode):
    """Notes the tensors that this thread copies from the host to the meta device."""

    def __init__(self):
        super().__init__()
        self.tensors = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func is torch.ops.aten._to_copy.default and args[0].is_cpu and result.is_meta:
            self.tensors.append(args[0])
        return result


@pytest.mark.parametrize("name", [name for name in tiny.VISION_FAMILIES if name != "general"])
def test_a_loader_with_a_model_sends_one_byte_a_value(name, monkeypatch):
    floats, small = (
        vlmpack.Loader(kits.data(name), model=kits.model(name), share_media=False, **how)
        for how in ({"uint8": False}, {})
    )
    expected = [batch["pixel_values"] for batch in floats]
    monkeypatch.setattr(model_setup, "device_of", lambda model: torch.device("meta"))
    with Sent() as sent:
        moved = [batch["pixel_values"] for batch in small.epochs(1)]
    assert all(each.is_meta and each.dtype == torch.float32 for each in moved)
    pixels = [each for each in sent.tensors if each.shape in {own.shape for own in expected}]
    assert sum(each.nbytes for each in pixels) == sum(each.numel() for each in expected)


@pytest.mark.parametrize(
    ("change", "sent"),
    [
        (lambda pixels: pixels, torch.uint8),
        (lambda pixels: pixels.flip(-1), torch.uint8),
        (lambda pixels: pixels * 0.9, torch.float32),
        (lambda pixels: pixels.flatten(), torch.float32),
        (lambda pixels: pixels.gt(0).byte(), torch.uint8),  # for a model that takes bytes
    ],
)
def test_a_family_of_the_users_gets_its_own_values_back(change, sent):
    data = copy(kits.data("llava"))

    class Own(type(data.family)):
        def image_arguments(self, samples, options):
            return {
                "pixel_values": change(super().image_arguments(samples, options)["pixel_values"])
            }

    object.__setattr__(data, "family", copy(data.family))
    data.family.__class__ = Own
    small, floats = (next(iter(vlmpack.Loader(data, 999, uint8=u))) for u in (True, False))
    assert small["pixel_values"].dtype == sent
    torch.testing.assert_close(small.to("cpu")["pixel_values"], floats["pixel_values"])
