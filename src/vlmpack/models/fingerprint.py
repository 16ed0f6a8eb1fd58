"""Digests of all that a family's tokens depend on, for the cache, the ranks and saved states."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

import xxhash

from vlmpack.compat import token_libraries

if TYPE_CHECKING:
    from vlmpack.models.family import Family

_ENCODING_VERSION = 1  # raise it when the same sample and settings give another `Encoded`
_INDEX_ONLY_VERSION = 2  # raise it after mending a rare fault, where states must still resume


def family_fingerprint(family: Family) -> dict[str, str]:
    """Named digests, which saved states hold."""
    own_id = vars(type(family)).get("saved_as") or (family.name, type(family).__name__)
    return {
        "model family": digest([*own_id, _ENCODING_VERSION]),
        "tokenizer": family.encoder.tokenizer_digest,
        "chat template": digest(family.encoder.template.source),
        "image settings": digest([family.image_token, family.image_settings()]),
        "labels": _labels_digest(family, family.options.changes()),
    }


def mixture_fingerprint(family: Family) -> dict[str, str]:
    """What of `family_fingerprint` all sources of a mixture must share."""
    settings = {
        k: v for k, v in family.image_settings().items() if k not in family.varying_settings
    }
    return family_fingerprint(family) | {
        "image settings": digest([family.image_token, settings]),
        "video settings": digest(family.video and family.video.common_settings()),
        "audio settings": _audio_digest(family),
        "labels": _labels_digest(family, {}),
    }


def index_fingerprint(family: Family) -> list[Any]:
    """`family_fingerprint`, with what else could change tokens under the same settings.

    Saved states leave that out, so that they resume after an upgrade that changes no size.
    """
    code = [token_libraries(), _INDEX_ONLY_VERSION, family.box_style, family.trial_layouts()]
    return [
        family_fingerprint(family),
        digest([*code, family.options.given()]),
        _audio_digest(family),
    ]


def _audio_digest(family: Family) -> str:
    return digest(family.audio and family.audio.settings())


def digest(value: Any) -> str:
    """Saved states hold these, so `cache.digest` cannot take its place."""
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True, default=str).encode())


def _labels_digest(family: Family, changes: dict[str, Any]) -> str:
    labels: list[Any] = [family.options.train_on, family.options.allow_special_tokens]
    return digest([*labels, *filter(None, [family.encoder.template.stops.change, changes])])
