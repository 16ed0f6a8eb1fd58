"""Find a model's seams, wrap them, and get them ready for a pass."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from inspect import isfunction, unwrap
from types import CodeType

from torch import nn

from vlmpack.models.family import Family
from vlmpack.models.towers.collation import tower_kinds
from vlmpack.models.towers.masked_audio import OWN_SEAMS, with_audio_embedded
from vlmpack.models.towers.store import holding
from vlmpack.models.towers.tower import Tower
from vlmpack.models.towers.weights import is_split
from vlmpack.models.wrappers import transformers_models

_TOWERS = "_vlmpack_towers"  # where they are found, even if the user wraps a seam in turn


def add_seams(model: nn.Module, family: Family) -> None:
    """Wrap the model's seams for the family's kinds of media. Usual tensors pass as before."""
    for tower in list(_new_towers(model, family)):
        own = vars(tower.owner)
        own[tower.name] = own.setdefault(_TOWERS, {})[tower.kind] = tower
        if "feature_attention_mask" in tower.__signature__.parameters:
            tower.owner.register_forward_pre_hook(with_audio_embedded, with_kwargs=True)


def towers_of(model: nn.Module) -> list[Tower]:
    return [tower for each in model.modules() for tower in vars(each).get(_TOWERS, {}).values()]


def kept_part(model: nn.Module, family: Family) -> str | None:
    """What `vision_cache` keeps by default: "output", "projector input" or nothing."""
    towers = [*towers_of(model), *_new_towers(model, family)]
    return next((each.kept_part() for each in towers if each.pays()), None)


def hold_outputs(*models: nn.Module) -> ExitStack:
    """Run a frozen vision tower once for each image, however many passes it is in.

        with vlmpack.hold_outputs(model, reference):
            ...  # one step's generate_shared, and all the passes over its pack_rollouts

    What the tower gives stays on its device meanwhile. A tower is frozen if none of its weights
    requires a gradient, and models with equal towers share its outputs.

    Args:
        *models: Those that will run. Under FSDP or ZeRO-3, every rank must call this.

    Returns:
        A context manager. Its `close` also lets the outputs go.
    """
    for model in models:
        read_weights(model, if_changed=True)
    stack = ExitStack()
    stack.enter_context(holding())
    return stack


def read_weights(model: nn.Module, *, if_changed: bool = False) -> list[Tower]:
    """Take the digests of a model's frozen towers, outside a forward pass. Gives the split ones."""
    towers = towers_of(model)
    split = [tower for tower in towers if is_split(tower.members())]
    if any(tower.kept_part() for tower in split):
        for module in model.modules():  # after a pass with no backward, FSDP leaves some whole
            if hasattr(type(module), "reshard"):
                module.reshard()  # type: ignore[operator]
    for tower in towers:
        tower.read_weights(if_changed=if_changed)
    return split


def _new_towers(model: nn.Module, family: Family) -> Iterator[Tower]:
    """A seam that is the user's own, or that `forward` reads otherwise, is left alone."""
    adapters = family.media_adapters()
    for module in transformers_models(model):
        for kind in tower_kinds(family).values():
            name, seam = f"get_{kind}_features", adapters[kind].seam
            owner: type = type(module)
            home = getattr(unwrap(getattr(owner, name, id)), "__module__", "")
            is_stock = home.startswith("transformers.models.") and name not in vars(module)
            if is_stock and {name, seam.fields[0]} <= _names_in(owner, "forward", False):
                seam = replace(seam, projector_axis=None) if family.needs.unproved else seam
                names = _names_in(owner, name, True)
                is_indirect = "get_input_embeddings" in names  # which may reach any module
                yield Tower(module, kind, seam, {*module._modules} if is_indirect else names)
            elif not hasattr(module, name) and owner.__name__ in OWN_SEAMS:
                yield Tower(module, kind, seam, OWN_SEAMS[owner.__name__][1])


@cache
def _names_in(owner: type, method: str, is_deep: bool) -> frozenset[str]:
    """The attributes that a method names, and if `is_deep`, that the methods which it names do."""

    def names(code: CodeType) -> set[str]:
        inner = (each for each in code.co_consts if isinstance(each, CodeType))
        return set(code.co_names).union(*map(names, inner))

    found, waiting = set[str](), {method}
    while waiting:
        name = waiting.pop()
        defined = (vars(each).get(name) for each in owner.__mro__)
        new = set[str]().union(*(names(unwrap(f).__code__) for f in defined if isfunction(f)))
        waiting |= new - found if is_deep else set()
        found |= new
    return frozenset(found)
