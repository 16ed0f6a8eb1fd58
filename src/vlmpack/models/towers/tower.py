"""A model's seam, wrapped so that its tower runs only on the distinct parts that are not kept."""

import weakref
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cached_property
from inspect import Signature, signature
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers.utils.generic import ModelOutput

from vlmpack.cache import CacheError
from vlmpack.models.fingerprint import digest
from vlmpack.models.guards import unguarded
from vlmpack.models.seams import Features, NotDivisibleError, Seam, TowerOutput
from vlmpack.models.towers import projectors, shelves
from vlmpack.models.towers.masked_audio import OWN_SEAMS
from vlmpack.models.towers.parts import Arguments, MediaParts, Samples, StandIn, places_in
from vlmpack.models.towers.store import FeatureStore, held
from vlmpack.models.towers.weights import (
    INPUT,
    OUTPUT,
    Member,
    Weights,
    is_split,
    members,
    steady_part,
)

_VERSION = 1  # raise it when the same file and settings give other pixels, or features are renamed
# What trainers change in a configuration, and no tower reads.
_NOT_SETTINGS = ("text_config", "_name_or_path", "use_cache", "_token_id", "architectures")

Run = Callable[[Arguments], Any]


class Tower:
    """Takes the place of one seam of `owner`, which runs the modules that have one of `names`.

    `shelf` is where the features for the next batches probably are.
    """

    def __init__(self, owner: nn.Module, kind: str, seam: Seam, names: Collection[str]) -> None:
        self._owner, self.kind, self._seam, self._names = weakref.ref(owner), kind, seam, names
        self.name = f"get_{kind}_features"
        self.shelf: Path | None = None
        self._weights: dict[str, Weights] = {}  # by what is kept
        self._unkept: set[str] = set()  # what would not divide among the parts
        self._has_divided = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Tower, (self.owner, self.kind, self._seam, self._names)

    @property
    def owner(self) -> Any:
        return self._owner()

    @property
    def _method(self) -> Any:
        kind = type(self.owner)
        return getattr(kind, self.name, None) or OWN_SEAMS[kind.__name__][0]

    @cached_property
    def __signature__(self) -> Signature:
        """By which `generate` chooses the arguments."""
        return signature(self._method.__get__(self.owner))

    def members(self, *, adapters: bool = True) -> list[Member]:
        return members(self.owner, self._names, adapters=adapters)

    def kept_part(self, tower: list[Member] | None = None) -> str | None:
        """What can be kept as the tower is now."""
        tower = tower or self.members()
        part = steady_part(tower)
        # Where it is split, ranks that hit and miss would not run it equally often.
        if part == INPUT and (is_split(tower) or self._seam.projector_axis is None):
            return None
        if part == INPUT and not projectors.encoder_layers(tower):
            return None
        return None if self._unkept & {part, OUTPUT} else part

    def pays(self) -> bool:
        """Whether reading what can be kept is quicker than computing it."""
        part = self.kept_part(tower := self.members())
        if part == INPUT:
            return projectors.is_worth_keeping(tower)
        return part == OUTPUT and any(each.is_encoder for each in tower)

    @property
    def weights(self) -> Weights | None:
        """As last read, for what can be kept now."""
        return self._weights.get(self.kept_part() or "")

    def read_weights(self, *, if_changed: bool = False) -> None:
        if part := self.kept_part(tower := self.members()):
            known, own = self._weights.get(part), _deciding(tower, part)
            if not (if_changed and known and known.are_current(own)):
                self._weights[part] = Weights(own, [self.kind, part, _facts(self.owner)])

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(each, StandIn) for each in (*args, *kwargs.values())):
            return self._with_stand_ins(args, kwargs)
        if not (torch.is_grad_enabled() and self._needs_no_gradient([*args, *kwargs.values()])):
            return self._method(self.owner, *args, **kwargs)
        with torch.no_grad():
            return self._method(self.owner, *args, **kwargs)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _needs_no_gradient(self, given: list[Any]) -> bool:
        """`enable_input_require_grads` would take the backward pass through a frozen tower."""
        is_wanted = any(torch.is_tensor(each) and each.requires_grad for each in given)
        return not is_wanted and steady_part(self.members()) == OUTPUT

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _with_stand_ins(self, args: Any, kwargs: dict[str, Any]) -> Any:
        def run(arguments: Arguments | None) -> Any:
            """On some parts' arguments, or else on the stand-ins' own values."""

            def put(value: Any) -> Any:
                if not isinstance(value, StandIn):
                    return value
                return unguarded(value.whole() if arguments is None else value.among(arguments))

            return self(*map(put, args), **{name: put(value) for name, value in kwargs.items()})

        names = self.__signature__.parameters
        given = dict(zip(names, args, strict=False)) | kwargs
        first = next(each for each in given.values() if isinstance(each, StandIn))
        named = {name: given.get(name) for name in names}  # other keywords are for the text
        is_intact = all(
            isinstance(each, StandIn) and each.parts is first.parts and not each.is_changed
            for each in named.values()
            if torch.is_tensor(each)
        )
        if is_intact and first.parts.kind == self.kind and OUTPUT not in self._unkept:
            with suppress(NotDivisibleError):
                return self._output(first.parts, run, named, first.like.device)
        return run(None)

    def _output(self, parts: MediaParts, run: Run, named: Arguments, device: torch.device) -> Any:
        tower = self.members()
        part = self.kept_part(tower) if parts.keeps else None
        store = self._store(parts, tower, part, self._context(named, device)) if part else None
        self.shelf = store.shelf if store else None
        kept, missing = _kept_and_missing(parts, store, device)
        if missing == parts.samples and not store:
            return run(parts.arguments(missing))
        if not (kept or self._has_divided) and is_split(tower):
            missing = parts.samples  # if it had to run again, other ranks would not join it
        output = None

        def features_of(
            samples: Samples, arguments: Arguments | None = None
        ) -> dict[int, Features]:
            nonlocal output
            places, output = places_in(samples), run(arguments or parts.arguments(samples))
            if not isinstance(output, ModelOutput):
                raise NotDivisibleError
            # In transformers 5.6, several models set `pooler_output` only as an attribute.
            fields = {name: each for name, each in vars(output).items() if each is not None}
            shares = self._seam.divide(fields, [parts.layouts[at] for at in places])
            self._has_divided = True
            return dict(zip(places, shares, strict=True))

        found, new = dict[int, Features](), dict[int, Features]()
        try:
            if part == INPUT and store:
                axis = self._seam.projector_axis or 0
                if missing:
                    with projectors.recording(tower, parts, places_in(missing), axis) as new:
                        found = features_of(missing)
                if again := parts.samples_of([at for at in kept if at not in found]):
                    with projectors.replaying(tower, [kept[at] for at in places_in(again)], axis):
                        found |= features_of(again, parts.blank.get(again))
            elif missing:
                new = features_of(missing)
                found = new | kept
            else:
                found = kept
                if is_split(tower):
                    run(parts.filler)  # other ranks may have missed, and need these shards
        except NotDivisibleError:
            self._unkept.add(INPUT if part == INPUT else OUTPUT)
            if part == INPUT or missing != parts.samples:
                raise
            return output
        if store:
            for place, features in (new | kept).items():
                store.put(place, features, is_new=place not in kept)
        return TowerOutput(**self._seam.join([_on(device, found[at]) for at in parts.firsts]))

    def _context(self, named: Arguments, device: torch.device) -> str:
        """A digest of what decides the output besides the weights and the parts."""
        config, kind = self.owner.config, device.type
        values = {name: getattr(config, name, None) for name in named}
        for name, value in named.items():
            if isinstance(value, StandIn):
                values[name] = [value.argument, value.dtype, value.is_inverted]
            elif value is not None and name != "output_hidden_states":
                values[name] = value
        return digest(
            [values, kind, torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)]
        )

    def _store(
        self, parts: MediaParts, tower: list[Member], part: str, context: str
    ) -> FeatureStore | None:
        if not (held or parts.keeps == "disk"):
            return None
        weights = self._weights.get(part)
        if weights is None or not weights.are_current(_deciding(tower, part)):
            self._weights.pop(part, None)
            if is_split(tower):
                return None  # until the next pass, as some of its shards are swapped out now
            self.read_weights()
            weights = self._weights[part]
        if weights.digest is None:
            return None
        shelf = None
        if parts.keeps == "disk" and weights.shared_digest:
            with suppress(CacheError):
                shelf = shelves.shelf_for(weights.shared_digest, context, has_inputs=part == INPUT)
        name = weights.digest + context
        return FeatureStore(parts=parts, name=name, shelf=shelf, is_sound=weights.latest_check())


def _kept_and_missing(
    parts: MediaParts, store: FeatureStore | None, device: torch.device
) -> tuple[dict[int, Features], Samples]:
    distinct = list(dict.fromkeys(parts.firsts))
    kept = {at: _on(device, own) for at in distinct if store and (own := store.get(at))}
    missing = parts.samples_of([at for at in distinct if at not in kept])
    if missing and device.type != "cpu" and missing not in parts.ready:
        # There it is quicker to run on a few more parts than to wait for decoding.
        needed = set(places_in(missing))
        missing = next((own for own in parts.ready if needed <= {*places_in(own)}), missing)
    return kept, missing


def _on(device: torch.device, features: Features) -> Features:
    return {name: each.to(device, non_blocking=each.is_cpu) for name, each in features.items()}


def _deciding(tower: list[Member], part: str) -> list[Member]:
    return tower if part == OUTPUT else [each for each in tower if each.is_encoder]


def _facts(owner: Any) -> list[Any]:
    """What decides the output besides the weights, and does not change during a pass."""
    config = {k: v for k, v in owner.config.to_dict().items() if not k.endswith(_NOT_SETTINGS)}
    units = (each for each in owner.modules() if hasattr(type(each), "_get_fsdp_state"))
    casts = sorted({str(each._get_fsdp_state()._mp_policy.param_dtype) for each in units})
    return [_VERSION, transformers.__version__, torch.__version__, config, casts]
