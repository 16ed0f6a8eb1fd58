"""What a loader does for the model that it feeds: preparing it, and making batches that suit it."""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import torch

from vlmpack.batch import Batch
from vlmpack.data.dataset import Dataset
from vlmpack.distributed.rendezvous import Rendezvous
from vlmpack.errors import SettingsError
from vlmpack.index import Measurer
from vlmpack.loading.assembly import Assembler
from vlmpack.loading.helper.offload import Offload
from vlmpack.loading.keeping import Keeping
from vlmpack.loading.options import LoadOptions
from vlmpack.loading.preparing import prepare_model, row_length
from vlmpack.loading.work import offload_for
from vlmpack.models import Family
from vlmpack.models.wrappers import device_of
from vlmpack.planning import PlanSettings

logger = logging.getLogger("vlmpack")


class ModelSetup(ABC):
    """The part of `BaseLoader` that knows nothing of epochs, passes or positions."""

    model: torch.nn.Module | None = None  # batches go to its device
    _has_trainer = _is_trainers_pass = False
    _outer_keeping: Keeping | None = None  # where its pass is a part of another loader's

    def __init__(self, family: Family, options: LoadOptions) -> None:
        self.family = copy(family)  # so that a later `check_model` changes nothing here
        self.options = options

    @property
    @abstractmethod
    def settings(self) -> PlanSettings: ...

    @property
    @abstractmethod
    def rank(self) -> int: ...

    @abstractmethod
    def __iter__(self) -> Iterator[Batch]: ...

    def _set_up_for(
        self, model: torch.nn.Module | None, given: Mapping[str, Any], data: Dataset | None = None
    ) -> dict[str, Any]:
        """Prepare a constructor's `model`, and return the plan settings that are chosen for it."""
        if model is None:
            if given["max_tokens"] is None:
                raise SettingsError("Give max_tokens, the length of a row, or else give model.")
            return {}
        prepared = prepare_model(model, self.family, given, data)
        self.model, self.family = model, prepared.family
        self.options = replace(self.options, **prepared.among(LoadOptions))
        planning = prepared.among(PlanSettings)
        if given["max_tokens"] is None:
            planning["max_tokens"] = row_length(model, data, given)
        if prepared.why_unpacked and not self.rank:
            logger.warning("Batches are padded and not packed: %s.", prepared.why_unpacked)
        return planning

    def prepare(self, model: torch.nn.Module, *, has_trees: bool = False) -> None:
        """Check and prepare a model for this loader's settings, as `prepare_model` describes."""
        given = vars(self.settings) | vars(self.options)
        data = getattr(self, "data", None)
        self.collate_for(prepare_model(model, self.family, given, data, has_trees=has_trees).family)
        self._fed[model] = has_trees

    def _give_to_trainer(self) -> None:
        """A trainer moves each batch to the device itself, so the pixels can stay bytes."""
        self._has_trainer = True
        if self.options.uint8 is None:
            self.options = replace(self.options, uint8=True)
            self.collate_for(self.family)

    def _trainers_pass(self) -> Iterator[Batch]:
        self._is_trainers_pass = True
        try:
            return iter(self)
        finally:
            self._is_trainers_pass = False

    def _device(self) -> torch.device | None:
        """Where the batches of a pass that begins now are moved, which turns bytes into floats."""
        if self.model is not None:
            return device_of(self.model)
        is_users_pass = self._has_trainer and not self._is_trainers_pass
        return torch.device("cpu") if is_users_pass and self.options.uint8 else None

    @cached_property
    def _fed(self) -> WeakKeyDictionary[torch.nn.Module, bool]:
        """The models that its batches go to, each with whether those hold pairs."""
        return WeakKeyDictionary({} if self.model is None else {self.model: False})

    @property
    def _vision_cache(self) -> bool | None:
        """`vision_cache`. A stream's images may never come again, and a transform's do not."""
        asked = self.options.vision_cache
        is_off = self.options.transform or (asked is None and not hasattr(self, "data"))
        return False if is_off else asked

    def _keeping(self, rendezvous: Rendezvous | None) -> Keeping:
        if self._outer_keeping is not None:
            return self._outer_keeping
        if self.options.vision_cache and not self._fed:
            raise SettingsError(
                "vision_cache=True needs the model whose tower it keeps. Give the loader "
                "model=model, or in a trainer leave packed_attention on."
            )
        models, has_pairs = [] if self.options.transform else [*self._fed], any(self._fed.values())
        return Keeping(models, self._vision_cache, rendezvous, has_reference=has_pairs)

    def collate_for(self, family: Family) -> None:
        """From the next pass on, make batches for the model that `Family.for_model` was given."""
        limit, data = family.needs.fixed_rope_length, getattr(self, "data", None)
        is_alone = self.settings.batch_size == 1 and not self.settings.is_packed
        if limit and limit != self.family.needs.fixed_rope_length and not is_alone:
            longest = data.index.tokens[data.ids.array].max() if data else math.inf
            if limit < min(longest, self.settings.max_tokens):
                raise SettingsError(
                    f"This model changes its rotary frequencies for a whole batch if one sample "
                    f"has over {limit} tokens. Make the loader with model=model, so that it plans "
                    "such samples apart."
                )
        self.family, self._assembler = family, Assembler(family, self.settings, self.options)
        vars(self).pop("_offload", None)

    @cached_property
    def _assembler(self) -> Assembler:
        return Assembler(self.family, self.settings, self.options)

    @cached_property
    def _offload(self) -> Offload:
        readers, measurers = self._read_through()
        return offload_for(self._assembler, readers, measurers, self.options)

    def _read_through(self) -> tuple[Any, Sequence[Measurer]]:
        """What the jobs read their samples from, and the measurers of those."""
        return None, ()
