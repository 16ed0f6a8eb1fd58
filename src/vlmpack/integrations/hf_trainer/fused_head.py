"""Run TRL's fused output layer on a batch's scored tokens, and on nothing else.

TRL's own call reads each label at the place before it, which is wrong where a branch forks from
scored tokens. Without Triton it also runs on every token of the row.
"""

from inspect import signature
from typing import Any

import numpy as np
import torch

from vlmpack.batch import Batch
from vlmpack.models.row_tensors import IGNORE_INDEX, LABEL_LOGITS
from vlmpack.packed_rows import on_device

_PLACES = "scored_places"
_BY_TOKEN = ("log_probs", "entropy", "mean_logits", "is_top1", "label_mask")


def use_fused_head(model: Any) -> bool:
    """Let `FusedHead` call this model, if TRL has given it such a layer."""
    for module in model.modules():
        if "forward" in vars(module) and _takes_flag(module.forward):
            backbone = module.base_model
            if not hasattr(backbone, "_vlmpack_states"):
                backbone._vlmpack_states = states = _StatesAtPlaces()
                backbone.register_forward_pre_hook(states.note, with_kwargs=True)
                backbone.register_forward_hook(states.select)
            return True
    return False


class FusedHead:
    """Stands for the model in TRL's `compute_loss`. `outputs` are those of the latest call.

    They have a value for each of `batch.packed_rows.scored`, in a single row.
    """

    def __init__(self, model: Any, batch: Batch) -> None:
        assert batch.packed_rows is not None
        self._model, self._scored = model, batch.packed_rows.scored
        self._distinct = batch.packed_rows.distinct_scored
        self.outputs: Any = None

    def __call__(self, *, fused_lm_head: bool = True, **arguments: Any) -> Any:
        ids, (places, predicting, inverse) = arguments["input_ids"], self._distinct
        # A filler batch has no scored token.
        wanted = np.stack([places, predicting]) if len(places) else np.zeros((2, 1), int)
        at, before = on_device(wanted, ids.device)
        targets = ids.flatten()[at] if len(places) else torch.full_like(at, IGNORE_INDEX)
        own = {k: value for k, value in arguments.items() if k not in ("labels", *LABEL_LOGITS)}
        own |= {_PLACES: before, "shift_labels": targets[None], "fused_lm_head": True}
        self.outputs = outputs = self._model(**own)
        for name in _BY_TOKEN:
            if (values := getattr(outputs, name, None)) is not None:
                outputs[name] = values[:, on_device(inverse, values.device)]
        return outputs

    def weighted_mean(self) -> torch.Tensor:
        losses: torch.Tensor = self.losses["scored_losses"]
        weights = self._scored.weights
        return (losses * on_device(weights / (weights.sum() or 1), losses.device)).sum()

    @property
    def losses(self) -> dict[str, Any]:
        """In the form that vlmpack's losses take in place of logits."""
        return {"scored_losses": -self.outputs.log_probs[0]}


class _StatesAtPlaces:
    """Hooks that cut a backbone's last hidden states down to the places that it was given."""

    _places: torch.Tensor | None = None

    def note(self, _: Any, given: Any, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        self._places = keywords.pop(_PLACES, None)
        return given, keywords

    def select(self, _: Any, __: Any, output: Any) -> None:
        places, self._places = self._places, None
        if places is not None:
            states = output.last_hidden_state
            output.last_hidden_state = states.flatten(0, 1)[places.to(states.device)][None]


def _takes_flag(forward: Any) -> bool:
    return "fused_lm_head" in signature(forward, follow_wrapped=False).parameters
