"""Choose the family for a processor."""

import os
import warnings
from typing import Any

from vlmpack.errors import SettingsError, UnsupportedModelError, VlmpackWarning
from vlmpack.models.attention.isolation import check_one_sequence
from vlmpack.models.families.audio_only import Qwen2AudioFamily, VoxtralFamily
from vlmpack.models.families.fixed import FixedFamily, FixedImageProcessor
from vlmpack.models.families.gemma3 import Gemma3Family, Gemma3nFamily
from vlmpack.models.families.gemma4 import Gemma4Family
from vlmpack.models.families.general import GeneralFamily, probe, why_not_packed
from vlmpack.models.families.idefics3 import Idefics3Family
from vlmpack.models.families.internvl import InternVLFamily
from vlmpack.models.families.lfm2 import Lfm2Family
from vlmpack.models.families.llava import LlavaFamily, LlavaNextFamily, OneVisionFamily
from vlmpack.models.families.nanovlm import NanoVLMFamily, NanoVLMProcessor
from vlmpack.models.families.omni import Qwen2_5OmniFamily, Qwen3OmniFamily
from vlmpack.models.families.paligemma import PaliGemmaFamily
from vlmpack.models.families.pixtral import PixtralFamily
from vlmpack.models.families.processor import ProcessorFamily
from vlmpack.models.families.qwen import Glm4vFamily, PaddleOcrFamily, QwenFamily
from vlmpack.models.families.self_check import compare_with_tokenizer
from vlmpack.models.families.unpacked import UnpackedFamily
from vlmpack.models.family import Family
from vlmpack.models.options import EncodeOptions
from vlmpack.models.pretrained import find_config, own_processor

# By class name, so that choosing one imports none of the others' transformers modules.
_BUILT_IN: dict[str, type[ProcessorFamily]] = {
    "Gemma3Processor": Gemma3Family,
    "Gemma3nProcessor": Gemma3nFamily,
    "Gemma4Processor": Gemma4Family,
    "Gemma4UnifiedProcessor": Gemma4Family,
    "Glm46VProcessor": Glm4vFamily,
    "Glm4vProcessor": Glm4vFamily,
    "Idefics3Processor": Idefics3Family,
    "InternVLProcessor": InternVLFamily,
    "Lfm2VlProcessor": Lfm2Family,
    "LlavaNextProcessor": LlavaNextFamily,
    "LlavaOnevisionProcessor": OneVisionFamily,
    "LlavaProcessor": LlavaFamily,
    "PaddleOCRVLProcessor": PaddleOcrFamily,
    "PaliGemmaProcessor": PaliGemmaFamily,
    "PixtralProcessor": PixtralFamily,
    "Qwen2VLProcessor": QwenFamily,
    "Qwen2_5OmniProcessor": Qwen2_5OmniFamily,
    "Qwen2_5_VLProcessor": QwenFamily,
    "Qwen3OmniMoeProcessor": Qwen3OmniFamily,
    "Qwen3VLProcessor": QwenFamily,
    "SmolVLMProcessor": Idefics3Family,
}
_AUDIO_ONLY = {"Qwen2AudioProcessor": Qwen2AudioFamily, "VoxtralProcessor": VoxtralFamily}
_REGISTERED: dict[str, type[ProcessorFamily]] = {}


def register_family(processor_class: type | str, family: type[ProcessorFamily]) -> None:
    """Use a family of your own for one class of processors, in place of any built-in one.

    Args:
        processor_class: The class or its name. Its subclasses are not meant.
        family: A subclass of `ProcessorFamily` or `TiledFamily`, in an importable module.
    """
    if not (isinstance(family, type) and issubclass(family, ProcessorFamily)):
        raise SettingsError(
            f"family must be a subclass of ProcessorFamily or TiledFamily, not {family!r}"
        )
    name = processor_class if isinstance(processor_class, str) else processor_class.__name__
    _REGISTERED[name] = family


def family_for(processor: Any, options: EncodeOptions | None = None) -> Family:
    """Find the family that counts tokens and lays out rows for a processor.

    Args:
        processor: As in `load`. The family works on a copy, so later changes don't reach it.
        options: The options for tokens and labels. By default, `load`'s defaults.

    Returns:
        The family.

    Raises:
        UnsupportedModelError: vlmpack cannot give the tokens that this processor gives.
    """
    options = options or EncodeOptions()
    kwargs = options.processor_kwargs or {}
    if isinstance(processor, FixedImageProcessor):
        if kwargs:
            name = type(processor).__name__
            raise SettingsError(f"pass {name} its settings, not processor_kwargs")
        fixed = NanoVLMFamily if isinstance(processor, NanoVLMProcessor) else FixedFamily
        return _checked(fixed(own_processor(processor, kwargs), options))

    config = find_config(processor, kwargs)
    check_one_sequence(config)  # first, as this reason matters most
    own = own_processor(processor, kwargs)
    make = _AUDIO_ONLY.get(type(own).__name__, _with_images)
    family = make(own, options) if hasattr(own, "tokenizer") else _checked(Family(own, options))
    if config is not None and isinstance(processor, str | os.PathLike):
        family.check_model(config, packed=False)
    elif config is not None:  # an object's image token may have been changed along with the model's
        family.needs = family.needs_of(config)
    if type(family) is GeneralFamily:
        warnings.warn(
            f"no family covers {type(own).__name__} with these settings, so the processor itself "
            "is run on every image, and once for each image size when measuring. Run "
            "`vlmpack verify` to check that your model keeps packed samples apart",
            VlmpackWarning,
            stacklevel=2,
        )
    return family


def _checked(family: Family) -> Family:
    compare_with_tokenizer(family)
    return family


def _with_images(processor: Any, options: EncodeOptions) -> ProcessorFamily:
    name = type(processor).__name__
    if not hasattr(processor, "image_processor") or not getattr(processor, "image_token", None):
        raise UnsupportedModelError(
            f"{name} has no image_processor or no image_token, so images cannot be placed among "
            "its tokens; for text alone, pass its tokenizer"
        )
    chosen = _REGISTERED.get(name) or _BUILT_IN.get(name)
    try:
        if chosen is None or not chosen.follows(processor):
            chosen = UnpackedFamily if why_not_packed(probe(processor)) else GeneralFamily
        family = chosen(processor, options)
        family.check_tokens()
    except (KeyError, TypeError, AttributeError) as error:
        if name in _REGISTERED:  # the user's own code, whose traceback they need
            raise
        raise UnsupportedModelError(
            f"a setting of this {name} has a form that cannot be used ({error!r}). If you changed "
            "the processor after loading it, pass the change in processor_kwargs"
        ) from error
    return family
