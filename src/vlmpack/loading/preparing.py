"""Check and prepare a model for its batches, and choose the options that are exact for it."""

import math
import warnings
from collections.abc import Mapping
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from inspect import signature, unwrap
from pkgutil import resolve_name
from typing import Any

from torch import nn

from vlmpack.compat import transformers_is_before
from vlmpack.data.dataset import Dataset
from vlmpack.data.schedule import dummies_of
from vlmpack.data.trees import count_trees
from vlmpack.errors import SettingsError, UnsupportedModelError, VlmpackWarning
from vlmpack.models import Family
from vlmpack.models.attention.audio_hooks import add_audio_hooks
from vlmpack.models.attention.hooks import add_hooks
from vlmpack.models.attention.isolation import UNPACKED_REMEDY, check_adapters
from vlmpack.models.attention.model_types import SHARE_KEYS
from vlmpack.models.attention.packed import find_decoder, use_packed_attention
from vlmpack.models.towers.setup import add_seams, towers_of
from vlmpack.models.wrappers import base_model, transformers_model
from vlmpack.options import Options, names_of
from vlmpack.planning.settings import BY_LENGTH, MOST_IN_GROUP, UNPACKED

# `verification` stands on the loaders, so they call it as a plugin, and only for unproved models.
_PROOF = "vlmpack.verification.proof"
_TREES = (
    "Preference pairs and keep_reasoning put a sample's branches in one row under any strategy, "
    "and this model cannot keep them apart. Use TRL's own DPOTrainer, or load without "
    "keep_reasoning"
)
_LEAST_ROW = 2048
_STREAM_ROW = 4096  # longer, as its samples' lengths are unknown
_ROW_MULTIPLE = 64


@dataclass(frozen=True, kw_only=True)
class Proof:
    """What `verify` showed of a model. `failure` says why it may not be packed."""

    failure: str | None = None
    was_run: bool = True
    shares: bool = False
    label_logits: bool = False


@dataclass(frozen=True, kw_only=True)
class Preparation:
    """`family` knows the model, and `chosen` are Loader options for those that were not given."""

    family: Family
    chosen: Mapping[str, Any]
    why_unpacked: str | None = None

    def among(self, group: type[Options]) -> dict[str, Any]:
        return {name: self.chosen[name] for name in names_of(group) if name in self.chosen}


def prepare_model(
    model: nn.Module,
    family: Family,
    given: Mapping[str, Any],
    data: Dataset | None = None,
    *,
    has_trees: bool = False,
    proves: bool = True,
) -> Preparation:
    """Check a model, and give it per-sample attention if it can take that. It is changed in place.

    A model of a type that no test covers is verified first, once.

    Args:
        model: it may be inside DDP, FSDP, PEFT or torch.compile.
        family: that of the data.
        given: the Loader options that are settled already.
        data: the samples, unless they are streamed.
        has_trees: whether streamed samples are pairs.
        proves: false where the caller is about to verify the model itself.

    Raises:
        UnsupportedModelError: the model does not suit the processor, or cannot take the packing,
            sharing or pairs that `given` or the data ask for.
        SettingsError: it is no torch module.
    """
    if not isinstance(model, nn.Module):
        raise SettingsError(
            f"model must be a torch.nn.Module, not a {type(model).__name__}. Load it first, with "
            "from_pretrained."
        )
    given = {name: value for name, value in given.items() if value is not None}
    family = _fitted(family, model)
    add_seams(model, family)
    add_audio_hooks(model)  # which unpacked batches need too
    has_trees |= bool(family.options.keep_reasoning if data is None else count_trees(data).trees)
    share = given.get("share_prefix", False)
    needs_trees = has_trees or share is True or share not in (False, 1)
    is_unpacked = given.get("strategy") in (*UNPACKED, BY_LENGTH) and given.get("padding") != "none"
    chosen: dict[str, Any] = {"uint8": bool(family.image_token)}
    if family.needs.unproved and proves:
        resolve_name(f"{_PROOF}:check_loss")(model, family)
    if is_unpacked and not needs_trees:
        return Preparation(family=family, chosen=_without(chosen, given))

    insists = needs_trees or "strategy" in given or given.get("padding") == "none"
    proof = Proof(failure=_refusal(model, family), shares=True, label_logits=True)
    follows_trees = not proof.failure and _choose_attention(model, family, needs_trees=needs_trees)
    if family.needs.unproved and proves and not proof.failure:
        proof = resolve_name(f"{_PROOF}:prove")(model, family, data, may_share=follows_trees)
    if proof.failure and not insists:
        is_free = given.get("batch_size", 1) == 1 and given.get("pad_to_multiple_of", 1) == 1
        chosen["strategy"] = (
            BY_LENGTH if is_free and given.get("padding") != "max_tokens" else "pad"
        )
        if transformers_model(model) is not None:  # which then numbers its own tokens
            family.needs = replace(family.needs, refusal=proof.failure)
        return Preparation(
            family=family, chosen=_without(chosen, given), why_unpacked=proof.failure
        )
    if proof.failure and proof.was_run:
        raise UnsupportedModelError(f"{proof.failure}. {_TREES if has_trees else UNPACKED_REMEDY}")
    if not proof.failure:
        family.needs = replace(family.needs, unproved=None)
    # A transform draws anew for each sample, which a shared image would not.
    can_share = follows_trees and proof.shares and not is_unpacked and "transform" not in given
    if can_share and _can_share(family):
        chosen["share_prefix"] = True if "samples_per_step" in given else MOST_IN_GROUP
    is_apart = "share_prefix" in given and share is not True and share in (False, 1)
    is_apart |= given.get("strategy") in (*UNPACKED, BY_LENGTH)
    if data is not None and towers_of(model) and not (is_apart or "transform" in given):
        chosen["share_media"] = True
    # Before 5.17 several models ignore shift_labels, but not those that gain most from it.
    is_heeded = not transformers_is_before(5, 17) or (
        follows_trees and find_decoder(model).config.model_type in SHARE_KEYS
    )
    if proof.label_logits and takes_label_logits(model) and is_heeded:
        chosen["logits"] = "labels"
    return Preparation(family=family, chosen=_without(chosen, given))


def row_length(model: nn.Module, data: Dataset | None, given: Mapping[str, Any]) -> int:
    """A `max_tokens` that holds the longest sample which the model can take."""
    length = _STREAM_ROW
    if data is not None:
        inner = transformers_model(model)
        text = inner and inner.config.get_text_config()
        limits = given.get("max_sample_tokens"), getattr(text, "max_position_embeddings", None)
        longest = int(data.index.tokens[data.ids.array].max(initial=0))
        longest = min([longest, *filter(None, limits)])
        length = max(_LEAST_ROW, longest + dummies_of(data).room)
    multiple = math.lcm(_ROW_MULTIPLE, given.get("pad_to_multiple_of") or 1)
    return length + -length % multiple


def takes_label_logits(model: nn.Module) -> bool:
    """Whether its forward is transformers' own, and can run the output layer at some places."""
    model = base_model(model)
    forward = unwrap(model.forward)  # Liger patches the instance, and ignores logits_to_keep
    is_stock = str(getattr(forward, "__module__", "")).startswith("transformers.models.")
    return is_stock and "logits_to_keep" in signature(forward).parameters


def _fitted(family: Family, model: nn.Module) -> Family:
    inner = transformers_model(model)
    if inner is not None:
        return family.for_model(inner.config, packed=False)
    family = copy(family)
    family.needs = replace(family.needs, unproved=f"the code of {type(base_model(model)).__name__}")
    return family


def _refusal(model: nn.Module, family: Family) -> str | None:
    try:
        check_adapters(model)
    except UnsupportedModelError as error:
        return str(error).partition(", or train it unpacked")[0]
    return family.needs.refusal


def _choose_attention(model: nn.Module, family: Family, *, needs_trees: bool) -> bool:
    """Whether the model now follows shared prefixes. The user's kernel is kept if it can serve."""
    if (decoder := find_decoder(model)) is None:
        return False
    attention = str(decoder.config._attn_implementation)
    is_wrong = family.needs.two_way and "flash" in attention
    if needs_trees or is_wrong or attention.removeprefix("vlmpack_") in ("sdpa", "eager"):
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "vlmpack has not been tested", VlmpackWarning)
                use_packed_attention(model)
            return True
        except UnsupportedModelError:  # the dense mask is slower, and as exact
            if needs_trees:
                raise
    add_hooks(model, decoder)
    return False


def _can_share(family: Family) -> bool:
    with suppress(UnsupportedModelError):
        family.check_sharing()
        return True
    return False


def _without(chosen: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in chosen.items() if name not in given}
