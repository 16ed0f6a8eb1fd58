"""Every difference between the supported versions of the libraries.

Wherever it can be, what to do is decided by what the library has or does, and not by its number.
"""

import math
import sys
from collections.abc import Mapping, Sequence
from functools import cache
from importlib import import_module
from inspect import signature
from types import SimpleNamespace
from typing import Any, get_args

import torch
from PIL.Image import Resampling

# In 5.20.1 their masks, or PaliGemma's two-way part, ignore `position_ids`. In 5.27 they don't.
_MENDED_IN_5_27 = frozenset(
    {"afmoe", "biogpt", "electra", "ernie", "falcon", "git", "gpt_oss", "opt", "roc_bert", "xglm"}
    | {"paligemma"}
)


def _version(library: str) -> tuple[int, ...]:
    return tuple(map(int, import_module(library).__version__.split(".")[:2]))


def transformers_is_before(major: int, minor: int) -> bool:
    return _version("transformers") < (major, minor)


def deepspeed_offloads_only_last_pass() -> bool:
    """Where ZeRO-1 or 2 is set to no accumulation, each backward pass overwrites the one before."""
    return _version("deepspeed") < (0, 19)


def types_that_leak_here() -> frozenset[str]:
    """The model types whose packed samples see each other in this transformers, but not later."""
    return _MENDED_IN_5_27 if transformers_is_before(5, 27) else frozenset()


def two_way_allows_flash_attention() -> bool:
    """Later versions refuse it, as it drops the images' two-way attention."""
    return transformers_is_before(5, 27)


def token_libraries() -> dict[str, str]:
    """The versions of the libraries whose code decides a sample's tokens."""
    names = ("jinja2", "tokenizers", "transformers")
    return {name: import_module(name).__version__ for name in names}


def image_overrides(processor: Any) -> Mapping[str, Any]:
    """The settings that a processor, or its class, gives its image processor on every call."""
    return call_defaults(processor, "images_kwargs")


def call_defaults(processor: Any, part: str) -> Mapping[str, Any]:
    """The same for any of its parts, such as "videos_kwargs"."""
    if hasattr(processor, part):
        return getattr(processor, part) or {}
    kind = processor if isinstance(processor, type) else type(processor)
    # Before transformers 5.27 they are the defaults of the type of the call's keywords.
    for base in kind.__mro__:
        if base.__module__.startswith("transformers.models."):
            keywords = signature(base.__call__).parameters.get("kwargs")
            declared = get_args(keywords.annotation) if keywords else ()
            named = vars(sys.modules[base.__module__]).get(f"{base.__name__}Kwargs")
            for own in (*declared, getattr(base, "valid_processor_kwargs", None), named):
                if found := getattr(own, "_defaults", {}).get(part):
                    return dict(found)
    return {}


def qwen3_omni_mixes_clips() -> bool:
    """In 5.6 its audio encoder's attention waits for a mask that it is never given."""
    module = import_module("transformers.models.qwen3_omni_moe.modeling_qwen3_omni_moe")
    return "attention_mask" in signature(module.Qwen3OmniMoeAudioAttention.forward).parameters


def omni_setting(processor: Any, name: str) -> float:
    """Before transformers 5.27 these are among the settings for video."""
    return float(getattr(processor, name, None) or call_defaults(processor, "videos_kwargs")[name])


def with_tracks(processor: Any, call: dict[str, Any], tracks: Sequence[bool]) -> dict[str, Any]:
    """An Omni processor's arguments, where some of the clips are the videos' sound, in order."""
    if not hasattr(processor, "load_audio_from_video"):
        return call | {"videos_kwargs": call["videos_kwargs"] | {"use_audio_in_video": True}}
    videos = [sum(tracks[:at]) if is_track else None for at, is_track in enumerate(tracks)]
    return call | {"load_audio_from_video": True, "audio_from_video_indices": videos}


def fast_mistral_tokenizer(tokenizer: Any) -> Any:
    """mistral-common's tokenizer gives no offsets, so transformers' own is made from its file."""
    if not hasattr(tokenizer, "_tokenizer_path"):
        return tokenizer
    convert = import_module("transformers.integrations.mistral").convert_tekken_tokenizer
    return convert(str(tokenizer._tokenizer_path))


def image_placeholder(processor: Any) -> str:
    """What a chat template writes for an image. Gemma 3's `image_token` is not that in 5.6."""
    is_gemma3 = any(base.__name__ == "Gemma3Processor" for base in type(processor).__mro__)
    usual = getattr(processor, "image_placeholder_token", None) or processor.image_token
    return str(processor.boi_token if is_gemma3 else usual)


def image_text(processor: Any, outputs: dict[str, Any]) -> str:
    """What a processor writes for one image, given these outputs of its image processor."""
    if hasattr(processor, "replace_image_token"):
        return str(processor.replace_image_token(outputs, 0))
    # transformers 5.6 has this only inside the call, which needs the pixels.
    token = str(processor.image_token)
    match outputs:
        case {"num_crops": [crops]}:  # Gemma 3
            one = str(processor.full_image_sequence)
            lead = f"Here is the original image {one} and here are some crops to help you see"
            return " ".join([lead, "better", *[one] * crops]) if crops else one
        case {"rows": [[rows]], "cols": [[columns]]}:  # Idefics3 and SmolVLM
            write = sys.modules[processor.__call__.__module__].get_image_prompt_string
            whole = getattr(processor, "global_image_tag", None) or processor.global_image_token
            marks = (processor.fake_image_token, token, whole)
            return str(write(rows, columns, processor.image_seq_len, *marks))
        case {"num_patches": [tiles]}:  # InternVL
            run = token * processor.image_seq_length * tiles
            return f"{processor.start_image_token}{run}{processor.end_image_token}"
    height, width = outputs["pixel_values"][0].shape[-2:]
    if "image_sizes" not in outputs:  # LLaVA
        patches = (height // processor.patch_size) * (width // processor.patch_size)
        count = patches + processor.num_additional_image_tokens
    elif outputs["batch_num_images"] != [1] and hasattr(processor, "num_image_tokens"):
        count = processor.num_image_tokens + 1  # one of OneVision's several images, and a newline
    else:
        count = processor._get_number_of_features(*outputs["image_sizes"][0], height, width)
    count -= processor.vision_feature_select_strategy == "default"
    return token * int(count)


@cache
def torch_has_lanczos() -> bool:
    """It has from 2.12 on."""
    image = torch.zeros(1, 3, 2, 2, dtype=torch.uint8, device="cpu")
    try:
        torch.nn.functional.interpolate(image, (3, 3), mode="lanczos", antialias=True)
    except (ValueError, NotImplementedError):
        return False
    return True


@cache
def torchvision_filter(resample: int) -> int:
    """The filter that transformers' torchvision backend uses when it is asked for `resample`.

    With transformers 5.6, or torchvision before 0.27, bicubic stands in for Lanczos.
    """
    if resample != Resampling.LANCZOS:
        return resample
    from transformers.image_processing_backends import TorchvisionBackend
    from transformers.image_utils import SizeDict

    stripes = torch.tensor([[[60, 200, 60, 60, 200, 200]]], dtype=torch.uint8, device="cpu")
    lanczos, bicubic = (
        TorchvisionBackend().resize(stripes, SizeDict(height=1, width=16), resample=each)
        for each in (Resampling.LANCZOS, Resampling.BICUBIC)
    )
    return Resampling.BICUBIC if torch.equal(lanczos, bicubic) else resample


def qwen3_replaces_wrapper(processor: Any) -> bool:
    """Whether a video's frames replace the template's start and end tokens too, or lie inside."""
    if not hasattr(processor, "replace_video_token"):
        return True
    wrapped = processor.vision_start_token + processor.video_token + processor.vision_end_token
    return bool(processor.get_text_with_replacements([wrapped], [], ["frames"])[0] == ["frames"])


def qwen_clip_positions(
    processor: Any, first: int, grid: tuple[int, ...], seconds: float, per_second: float
) -> torch.Tensor:
    """The M-RoPE positions of a Qwen2-VL or 2.5-VL clip from `first`, and of the next token.

    The rule has changed between versions, so the model's own method is asked. It needs no weights.
    """
    kind = getattr(
        import_module("transformers"), type(processor).__name__.replace("Processor", "Model")
    )
    model, vision = kind.__new__(kind), {"spatial_merge_size": 1, "tokens_per_second": per_second}
    vars(model)["config"] = SimpleNamespace(vision_config=SimpleNamespace(**vision))
    types = torch.tensor([[0] * first + [2] * math.prod(grid) + [0]])
    clip = {"video_grid_thw": torch.tensor([grid]), "second_per_grid_ts": torch.tensor([seconds])}
    positions: torch.Tensor = model.get_rope_index(types, mm_token_type_ids=types, **clip)[0]
    return positions[:, 0, first:]
