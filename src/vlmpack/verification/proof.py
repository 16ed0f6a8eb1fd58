"""Verify a model of an unproved type on a few short samples, before a loader packs for it."""

import warnings
from contextlib import suppress
from copy import copy
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from vlmpack.data.dataset import Dataset
from vlmpack.data.load import load
from vlmpack.errors import UnsupportedModelError, VlmpackError, VlmpackWarning
from vlmpack.loading.indexed.loader import Loader
from vlmpack.loading.preparing import Proof, takes_label_logits
from vlmpack.models import Family
from vlmpack.models.wrappers import base_model, is_sharded
from vlmpack.verification.run import verify
from vlmpack.verification.runner import Runner
from vlmpack.verification.trial_data import generated_records, short_selection

_SOME_TEXT = "A red square is beside a blue circle."
# So that the next loader needs no run, and gets the same answer after FSDP has sharded the model.
_proofs: WeakKeyDictionary[nn.Module, dict[tuple[str, bool], Proof]] = WeakKeyDictionary()


def check_loss(model: nn.Module, family: Family) -> None:
    """Raise UnsupportedModelError if it would learn to copy its input, as BART's decoder does."""
    if family.shift_labels or not _can_run(model):
        return
    ids = torch.tensor([family.tokenizer.encode(_SOME_TEXT, add_special_tokens=False)])
    copies = False
    with suppress(VlmpackError):  # `prove` reports a model that cannot be run
        runner = Runner(model)
        with runner.evaluating():
            fields = runner.call(runner.lone_arguments({"input_ids": ids, "labels": ids}))
            logits = runner.logits(fields, {"input_ids": ids})[0].float().cpu()
        if fields.get("loss") is not None:
            loss, entropy = float(fields["loss"]), nn.functional.cross_entropy
            own, following = entropy(logits, ids[0]), entropy(logits[:-1], ids[0, 1:])
            # An untrained model's two are close, so the loss must be far nearer to the first.
            copies = bool(10 * abs(loss - own) + runner.precision * loss < abs(loss - following))
    if copies:
        raise UnsupportedModelError(
            f"The loss of {type(base_model(model)).__name__} does not shift its labels, so it "
            "would learn to repeat each token and not to predict the next. Wrap it in a module "
            "whose forward passes it labels that are shifted by one."
        )


def prove(model: nn.Module, family: Family, data: Dataset | None, *, may_share: bool) -> Proof:
    """Whether it can be packed, and then also take shared prefixes and logits at the labels."""
    known, key = _proofs.setdefault(base_model(model), {}), (family.name, may_share)
    if key in known:
        return known[key]
    untested = f"vlmpack has not been tested with {family.needs.unproved}"
    if not _can_run(model):
        return Proof(
            failure=f"{untested}, and cannot verify it without all its weights. Make the loader "
            "before sharding the model",
            was_run=False,
        )
    family = copy(family)
    family.needs = replace(family.needs, unproved=None)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", VlmpackWarning)  # of data that the user didn't give
            samples = _generated(family) if data is None else data
            proof = _tried(model, replace(samples, family=family), may_share)
    except VlmpackError as error:
        proof = Proof(failure=f"could not run ({error})", was_run=False)
    if proof.failure:
        proof = replace(proof, failure=f"{untested}, and verify {proof.failure}")
    if proof.was_run:
        known[key] = proof
    return proof


def _can_run(model: nn.Module) -> bool:
    return not (is_sharded(model) or any(weight.is_meta for weight in model.parameters()))


def _generated(family: Family) -> Dataset:
    records = generated_records(images=bool(family.image_token), rows=1, share_prefix=True)
    return load(records, family.made_from)


def _tried(model: nn.Module, data: Dataset, may_share: bool) -> Proof:
    few, length = short_selection(data, 1, share_prefix=may_share)
    alone: dict[str, Any] = {"rank": 0, "world_size": 1, "num_workers": 0, "pin_memory": False}
    ways = [(may_share, takes_label_logits(model)), (may_share, False), (False, False)]
    for shares, label_logits in dict.fromkeys(ways):
        logits = "labels" if label_logits else "all"
        loader = Loader(few, length, share_prefix=shares, logits=logits, **alone)
        if result := verify(model, loader, batches=1):
            was_shared = any(batch.shares_prefix for batch in loader.peek(loader.options))
            return Proof(shares=shares and was_shared, label_logits=label_logits)
    evidence = result.findings[0].evidence.rstrip(".")
    return Proof(failure=f"found: {evidence}", was_run=result.faults != ("inconclusive",))
