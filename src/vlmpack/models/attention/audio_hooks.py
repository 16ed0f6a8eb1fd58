"""Hooks that give a clip in a batch what it gets alone, where a stock model comes only close.

Gemma 3n's and Qwen3-Omni's encoders pad a batch's clips to one length, and have no mask between
their convolutions. So a clip's last token would hear what the first one makes of the padding.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from vlmpack.models.row_tensors import FRACTION_UNIT, FRACTIONS

_LENGTHS = "vlmpack_lengths"  # on a convolution: the frames that count in each of its next inputs


def add_audio_hooks(model: nn.Module) -> None:
    modules: list[Any] = list(model.modules())
    for each in modules:
        match type(each).__name__:
            case "Gemma3nAudioEncoder":
                _mask(each, [each.subsample_conv_projection.conv_0], _gemma3n_frames, axis=2)
            case "Qwen3OmniMoeAudioEncoder":
                _mask(each, [each.conv2d1, each.conv2d2], _qwen3_frames, axis=3)
            case "Qwen3OmniMoeThinkerTextModel" if _first_time(each):
                each.register_forward_pre_hook(_with_fractions, with_kwargs=True)


def _first_time(module: nn.Module) -> bool:
    is_new = "vlmpack_audio_hooks" not in vars(module)
    vars(module)["vlmpack_audio_hooks"] = True
    return is_new


def _mask(encoder: nn.Module, layers: list[nn.Module], frames: Any, axis: int) -> None:
    """Each of the `layers` halves the frames, which lie along `axis`."""
    if _first_time(encoder):
        encoder.register_forward_pre_hook(partial(_note, frames, layers), with_kwargs=True)
        for layer in layers:
            layer.register_forward_hook(partial(_zero_padding, axis))


def _note(frames: Any, layers: list[nn.Module], encoder: Any, args: Any, kwargs: Any) -> None:
    lengths = frames(encoder, *args, **kwargs)
    for layer in layers:
        vars(layer)[_LENGTHS] = lengths = (lengths + 1) // 2


def _gemma3n_frames(encoder: Any, audio_mel: Tensor, *_: Any, **__: Any) -> Tensor:
    """The loader pads with zeros. The processor does not, and its batches stay as they are."""
    return audio_mel.any(2).sum(1)


def _qwen3_frames(encoder: Any, input_features: Tensor, feature_lens: Tensor, **_: Any) -> Tensor:
    """By chunk. The last chunk of a longer clip is padded even alone, and so stays as it is."""
    chunk = 2 * encoder.n_window
    return feature_lens.clamp(max=chunk).repeat_interleave(-(-feature_lens // chunk))


def _zero_padding(axis: int, layer: nn.Module, args: Any, output: Tensor) -> Tensor:
    # An encoder may give a layer its batch in several calls.
    waiting = vars(layer)[_LENGTHS].to(output.device)
    lengths, vars(layer)[_LENGTHS] = waiting[: len(output)], waiting.roll(-len(output))
    frames = torch.arange(output.shape[axis], device=output.device).view(-1, *[1] * (3 - axis))
    return output.masked_fill(frames >= lengths.view(-1, 1, 1, 1), 0)


def _with_fractions(decoder: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    if FRACTIONS not in kwargs:
        return None
    rest = {name: value for name, value in kwargs.items() if name != FRACTIONS}
    return args, rest | {"position_ids": kwargs["position_ids"] + kwargs[FRACTIONS] / FRACTION_UNIT}
