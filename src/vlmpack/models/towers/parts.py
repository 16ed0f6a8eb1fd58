"""The media that a batch holds, and the tensors that stand for it among a model's arguments."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch
import torch._dynamo
from torch.utils._pytree import tree_map_only

from vlmpack.models.encoding.image_layout import ImageLayout
from vlmpack.models.seams import Features, Seam

Arguments = dict[str, Any]
Samples = tuple[tuple[int, ...], ...]  # places among a batch's parts
# Whether a frozen tower's output may be used again: within `hold_outputs`, or from the disk too.
Keeps = bool | Literal["disk"]

_PIXELS = "pixel_values"
_T = torch.Tensor
_FACTS = ("dtype", "device", "layout", "requires_grad", "is_cuda", "is_cpu", "is_meta", "is_nested")
# What trainers and wrappers do to every argument. None of it needs the values.
_QUESTIONS = {getattr(_T, name).__get__ for name in _FACTS}
_QUESTIONS |= {_T.is_pinned, _T.is_floating_point, _T.is_complex}
_QUESTIONS |= {torch.is_floating_point, torch.is_complex}
_MOVES = {_T.to, _T.cpu, _T.cuda, _T.float, _T.half, _T.bfloat16, _T.pin_memory}


@dataclass(eq=False, kw_only=True)
class MediaParts:
    """The parts of a pass that go through one tower, in the order of their tokens.

    Parts with one of `keys` give the same features, and None is like no other. `kept` has the
    features that were read from `shelf` when the batch was made. `ready` holds the arguments that
    were made then, and `make` makes those of other samples, which may mean decoding. `filler` is
    the least that the tower can run on, and `normalize` turns bytes into the model's floats.
    """

    kind: str
    keys: Sequence[str | None]
    layouts: Sequence[ImageLayout]
    samples: Samples
    seam: Seam
    keeps: Keeps
    shelf: Path | None
    filler: Arguments = field(default_factory=dict)
    kept: dict[str, Features] = field(default_factory=dict)
    ready: dict[Samples, Arguments] = field(default_factory=dict)
    blank: dict[Samples, Arguments] = field(default_factory=dict)  # right but for their pixels
    make: Callable[[Samples], Arguments] = NotImplemented
    normalize: Callable[[Arguments], Arguments] = dict

    @cached_property
    def firsts(self) -> list[int]:
        """For each part, the place of the first that is like it."""
        seen: dict[object, int] = {}
        return [seen.setdefault(key or place, place) for place, key in enumerate(self.keys)]

    def samples_of(self, places: Sequence[int]) -> Samples:
        if len(places) == len(self.keys):
            return self.samples
        return tuple(map(tuple, self.seam.samples(self.layouts, places) if places else ()))

    def arguments(self, samples: Samples) -> Arguments:
        if samples not in self.ready:
            self.ready[samples] = self.make(samples)
        return self.ready[samples]

    def stand_ins(self) -> dict[str, torch.Tensor]:
        """The model's arguments for all the parts."""
        empty = {name: torch.empty(0, dtype=each.dtype) for name, each in self.filler.items()}
        for name in (each for each in empty if each.startswith(_PIXELS)):
            empty[name] = empty[name].float() if empty[name].dtype == torch.uint8 else empty[name]
        return {name: StandIn.of(self, name, like) for name, like in empty.items()}


def places_in(samples: Samples) -> list[int]:
    return [place for sample in samples for place in sample]


class StandIn(torch.Tensor):
    """An argument for all of `parts`, which is made only if something other than a seam reads it.

    So another model, or the user's own code, gets the usual tensor, at the cost of decoding.
    """

    parts: MediaParts
    argument: str
    like: torch.Tensor  # is empty, and has the dtype and the device
    is_inverted = False
    _whole: torch.Tensor | None = None
    _whole_version = 0

    @classmethod
    def of(cls, parts: MediaParts, argument: str, like: torch.Tensor) -> "StandIn":
        made = like.as_subclass(cls)
        made.parts, made.argument, made.like = parts, argument, like
        return made

    def among(self, arguments: Arguments) -> torch.Tensor:
        """Its value in the arguments of some parts, moved and cast as it has been."""
        name, value = self.argument, arguments[self.argument]
        value = value.to(self.like.device, non_blocking=value.is_cpu)
        value = self.parts.normalize({name: value})[name].to(self.like.dtype)
        return ~value if self.is_inverted else value  # type: ignore[no-any-return]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def whole(self) -> torch.Tensor:
        if self._whole is None:
            with torch.inference_mode(False):  # in which a change would leave no mark
                self._whole = self.among(self.parts.arguments(self.parts.samples)).clone()
            self._whole_version = self._whole._version
        return self._whole

    @property
    def is_changed(self) -> bool:
        """Whether it was edited in place or wants a gradient, so that its keys no longer hold."""
        whole = self._whole
        return whole is not None and (whole._version != self._whole_version or whole.requires_grad)

    # These do not always come through `__torch_function__`, as in torch.compile's guards.
    shape: Any = property(lambda self: self.whole().shape)
    ndim: Any = property(lambda self: self.whole().ndim)

    def as_subclass(self, cls: Any) -> Any:
        return self.whole().as_subclass(cls)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        own, kwargs = args[0] if args else None, kwargs or {}
        if isinstance(own, cls) and not own.is_changed:
            if func in _QUESTIONS:
                return func(own.like)
            if func is _T.size and args[1:] == (0,) and own.argument.startswith(_PIXELS):
                return own.parts.seam.length(own.parts.layouts) or len(own.whole())
            if func in _MOVES or func is _T.__invert__:  # as Gemma 3n does to its audio's mask
                if (like := func(own.like, *args[1:], **kwargs)) is own.like:
                    return own
                made = cls.of(own.parts, own.argument, like)
                made.is_inverted = own.is_inverted != (func is _T.__invert__)
                return made
        args, kwargs = tree_map_only(cls, cls.whole, (args, kwargs))
        return func(*args, **kwargs)


# torch.compile would take its empty storage for its values.
getattr(torch._dynamo.config, "nontraceable_tensor_subclasses", set[type]()).add(StandIn)
