"""From a model's name or the user's processor: an own processor, a configuration and a class."""

import copy
import os
from collections.abc import Mapping
from typing import Any

import transformers
from PIL import Image
from tokenizers import Tokenizer

from vlmpack.compat import image_overrides
from vlmpack.errors import SettingsError

HUB_KEYS = ("cache_dir", "local_files_only", "revision", "subfolder", "token", "trust_remote_code")


def own_processor(source: Any, kwargs: Mapping[str, Any]) -> Any:
    """A processor or tokenizer that nobody else holds, with `kwargs` applied."""
    if isinstance(source, str | os.PathLike):
        processor = _load("AutoProcessor", os.fspath(source), _hub_kwargs(kwargs))
    else:
        processor = _copy_of(source)
    if not hasattr(processor, "tokenizer") and not hasattr(processor, "convert_tokens_to_ids"):
        raise SettingsError(
            "processor must be a model's name or folder, a transformers processor, a tokenizer or "
            f"a FixedImageProcessor, but this is a {type(processor).__name__}"
        )
    _configure(processor, {key: value for key, value in kwargs.items() if key not in HUB_KEYS})
    return processor


def _copy_of(processor: Any) -> Any:
    # A tokenizer keeps the vocabulary and merges that it was built from, and never changes them.
    tokenizer = getattr(processor, "tokenizer", processor)
    kept = (getattr(tokenizer, name, None) for name in ("_vocab", "_merges"))
    copies = {id(value): value for value in kept if value is not None}
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if isinstance(backend, Tokenizer) and (twin := _sharing_vocabulary(backend)):
        copies[id(backend)] = twin
    return copy.deepcopy(processor, copies)


def _sharing_vocabulary(backend: Tokenizer) -> Tokenizer | None:
    """A copy that spares parsing the vocabulary again, if its added tokens get the same ids."""
    twin = Tokenizer(backend.model)
    for name in ("normalizer", "pre_tokenizer", "post_processor", "decoder"):
        if (stage := getattr(backend, name)) is not None:
            setattr(twin, name, copy.deepcopy(stage))
    twin.encode_special_tokens = backend.encode_special_tokens
    added = backend.get_added_tokens_decoder()
    twin.add_tokens([added[token_id] for token_id in sorted(added)])
    return twin if twin.get_added_tokens_decoder() == added else None


def load_tokenizer(name: str) -> Any:
    return _load("AutoTokenizer", name, {})


def find_config(source: Any, kwargs: Mapping[str, Any]) -> Any:
    """The configuration of the model that a name or processor belongs to, if it is at hand."""
    hub = {"trust_remote_code": False, **_hub_kwargs(kwargs)}
    is_assembled = hasattr(source, "tokenizer")
    if not isinstance(source, str | os.PathLike):
        source = getattr(getattr(source, "tokenizer", source), "name_or_path", "")
        hub["local_files_only"] = True
    try:
        config = _load("AutoConfig", os.fspath(source), hub) if source else None
    except SettingsError:
        return None
    # A processor built around a text model's tokenizer is for some other model.
    borrowed = is_assembled and config is not None and config.get_text_config() is config
    return None if borrowed else getattr(config, "thinker_config", config)


def _hub_kwargs(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {key: kwargs[key] for key in HUB_KEYS if key in kwargs}


def _load(auto_class: str, name: str, kwargs: Mapping[str, Any]) -> Any:
    try:
        return getattr(transformers, auto_class).from_pretrained(name, **kwargs)
    except Exception as error:  # a damaged file makes tokenizers raise a bare Exception
        raise SettingsError(
            f"cannot load {name!r} with {auto_class}; it must be a model's name on the hub or a "
            f"folder written by save_pretrained: {error}"
        ) from error


def _configure(processor: Any, kwargs: Mapping[str, Any]) -> None:
    image_processor = getattr(processor, "image_processor", None)
    image_keys = getattr(getattr(image_processor, "valid_kwargs", None), "__annotations__", {})
    changes = {key: copy.deepcopy(value) for key, value in kwargs.items() if key in image_keys}
    for key, value in kwargs.items():
        if key.startswith("do_") and not isinstance(value, bool):
            raise SettingsError(f"processor_kwargs: {key} must be true or false, not {value!r}")
        if key in vars(processor):
            setattr(processor, key, value)
        elif key not in changes:
            raise SettingsError(
                f"processor_kwargs: {type(processor).__name__} has no setting {key!r}; it has "
                + ", ".join(["chat_template", *sorted(image_keys)])
            )
    if image_processor is not None and changes:
        try:
            changed = image_processor.from_dict(image_processor.to_dict() | changes)
            overrides = {**image_overrides(processor), **changes}
            changed(Image.new("RGB", (64, 64)), **overrides)  # most values are checked only now
        except Exception as error:  # transformers raises many types for a bad value
            raise SettingsError(
                f"processor_kwargs: {type(image_processor).__name__} cannot use {changes} "
                f"({error}); see its documentation for the values that it takes"
            ) from error
        processor.image_processor = changed
    if image_overrides(processor):
        _change_overrides(processor, changes)


def _change_overrides(processor: Any, changes: Mapping[str, Any]) -> None:
    """Some processors override their image processor's settings on every call.

    transformers doesn't save those overrides. It does save the tokenizer's arguments, and prefers
    them, so changed values are kept there too.
    """
    saved, defaults = processor.tokenizer.init_kwargs, image_overrides(type(processor))
    processor.images_kwargs = dict(image_overrides(processor))
    for key, old in processor.images_kwargs.items():
        processor.images_kwargs[key] = value = changes.get(key, saved.get(key, old))
        if key in saved or value != defaults.get(key):
            saved[key] = value


def auto_class(config: Any) -> Any:
    """The transformers class that makes a model to train from this configuration."""
    library: Any = transformers
    if thinker := getattr(config, "thinker_config", None):  # an Omni model's part that writes text
        return library.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(thinker)]
    if type(config) in library.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return library.AutoModelForImageTextToText
    has_audio = (
        hasattr(config, "audio_config") and type(config) in library.MODEL_FOR_MULTIMODAL_LM_MAPPING
    )
    return library.AutoModelForMultimodalLM if has_audio else library.AutoModelForCausalLM
