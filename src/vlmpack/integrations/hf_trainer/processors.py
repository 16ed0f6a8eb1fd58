"""Make sure that a model is saved with the processor that prepared its training data."""

import json
from typing import Any

from vlmpack.compat import fast_mistral_tokenizer, image_overrides
from vlmpack.data.dataset import Dataset
from vlmpack.data.saved_processor import (
    image_sources,
    processor_changes,
    video_changes,
    video_sources,
)
from vlmpack.errors import SettingsError
from vlmpack.loading.base import BaseLoader
from vlmpack.loading.indexed.loader import Loader
from vlmpack.models import Family
from vlmpack.models.families.fixed import FixedImageProcessor
from vlmpack.models.pretrained import own_processor

_TRIAL_TEXT = "Is Café № 12 OPEN?\n\n  Yes."
_SPECIAL_ROLES = ("bos_token", "eos_token", "pad_token")
_IGNORED = {
    *("auto_map", "image_processor_type", "processor_class"),
    *("video_processor", "video_processor_type"),
}


def processor_of(data: Dataset | BaseLoader[Any]) -> Any:
    """A copy of what transformers can save: a FixedImageProcessor gives its tokenizer."""
    family = data.family
    is_fixed = isinstance(family.made_from, FixedImageProcessor)
    return own_processor(family.tokenizer if is_fixed else family.made_from, _changes(data))


def check_processor(given: Any, loader: BaseLoader[Any]) -> None:
    """`given` must equal the loader's processor, or its tokenizer or image processor."""
    family = loader.family
    differences = _differences(given, family, family.made_from)
    if differences and _changes(loader):  # it may be the one that an earlier run saved
        differences = _differences(given, family, processor_of(loader))
    if differences := differences + _video_differences(given, loader):
        raise SettingsError(
            "processing_class differs from the processor that train_dataset was loaded with, in: "
            f"{', '.join(differences)}. The saved model would get other inputs than it was "
            "trained on. Leave processing_class out, or make your changes before vlmpack.load."
        )


def save_whole(given: Any, loader: BaseLoader[Any], folder: str) -> None:
    """Trainer has saved `given`, which may be a part, or lack the data's image settings."""
    if _is_whole(given, loader.family) and not _changes(loader):
        return
    processor, tokenizer = processor_of(loader), getattr(given, "tokenizer", given)
    # These may have been set since `load`, by the user or by TRL.
    special = {role: token for role in _SPECIAL_ROLES if (token := getattr(tokenizer, role, None))}
    getattr(processor, "tokenizer", processor).add_special_tokens(special)
    processor.save_pretrained(folder)


def _changes(given: Dataset | BaseLoader[Any]) -> dict[str, Any]:
    data = given.data if isinstance(given, Loader) else given
    if isinstance(data, Dataset):
        images, videos = image_sources(data.index), video_sources(data.index)
    else:
        images = data._image_sources()
        videos = images if data._has_video() else []
    return processor_changes(data.family, images) | video_changes(data.family, videos)


def _is_whole(given: Any, family: Family) -> bool:
    return _has_media(given) or family.made_from is family.tokenizer


def _has_media(processor: Any) -> bool:
    return hasattr(processor, "image_processor") or hasattr(processor, "feature_extractor")


def _differences(given: Any, family: Family, trained: Any) -> list[str]:
    tokenizer = fast_mistral_tokenizer(getattr(given, "tokenizer", given))
    is_whole, found = _is_whole(given, family), []
    if hasattr(tokenizer, "get_vocab"):
        if not _same_tokens(tokenizer, family.tokenizer, is_whole=is_whole):
            found.append("tokenizer")
        if is_whole and _template(given) != _template(trained):
            found.append("chat template")
    if not _has_media(trained):
        return found
    if _has_media(given):
        theirs, ours = _settings(own_processor(given, {})), _settings(trained)
    elif hasattr(given, "preprocess"):
        theirs, ours = _plain(given.to_dict()), _plain(trained.image_processor.to_dict())
    else:
        return found
    return found + _unequal(theirs, ours)


def _same_tokens(given: Any, trained: Any, *, is_whole: bool) -> bool:
    """A padding token may be new, and a bare tokenizer may lack the tokens that processors add."""
    theirs, ours = given.get_vocab(), trained.get_vocab()
    different = {token for token, _ in theirs.items() ^ ours.items()}
    if not is_whole:
        different -= trained.get_added_vocab().keys() - theirs.keys()
    different -= {given.pad_token} - ours.keys()
    return not different and given.encode(_TRIAL_TEXT) == trained.encode(_TRIAL_TEXT)


def _template(processor: Any) -> Any:
    tokenizer = getattr(processor, "tokenizer", processor)
    return getattr(processor, "chat_template", None) or getattr(tokenizer, "chat_template", None)


def _settings(processor: Any) -> dict[str, Any]:
    own = processor.to_dict()
    images = own.pop("image_processor", {})
    return _plain(own | images | image_overrides(processor))


def _video_differences(given: Any, loader: BaseLoader[Any]) -> list[str]:
    both = [getattr(each, "video_processor", None) for each in (given, loader.family.made_from)]
    if not loader._has_video() or None in both:
        return []
    theirs, ours = (_plain(each.to_dict()) for each in both if each is not None)
    saved = _changes(loader).get("video_processor")  # an earlier run may have saved this one
    is_saved = saved is not None and theirs == _plain(saved.to_dict())
    return [] if is_saved else [f"video_processor.{name}" for name in _unequal(theirs, ours)]


def _unequal(theirs: dict[str, Any], ours: dict[str, Any]) -> list[str]:
    return sorted(name for name in theirs | ours if theirs.get(name) != ours.get(name))


def _plain(settings: dict[str, Any]) -> dict[str, Any]:
    """As they are after saving and loading, which turns tuples into lists."""
    loaded = json.loads(json.dumps(settings, default=str))
    return {name: value for name, value in loaded.items() if name.lstrip("_") not in _IGNORED}
