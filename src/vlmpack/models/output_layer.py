"""The log-probabilities of a batch's scored tokens, a chunk at a time.

A batch can ask the model to defer its logits. Hooks then note what its output layer is given and
what weights it has, and the layer is applied here, where the logits need never all exist.
"""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from vlmpack.batch import Batch
from vlmpack.errors import SettingsError, UnsupportedModelError
from vlmpack.models.calling import fields_of
from vlmpack.models.wrappers import base_model, transformers_model, unwrapped
from vlmpack.packed_rows import on_device

DEFER_LOGITS = "defer_logits"  # the model argument that asks for it

_LEAST_CHUNK, _CHUNK = 64, 512  # tokens
_LOGITS_A_TOKEN = 16384  # held at once, so that a small batch needs little memory here too
_STATE = "_vlmpack_deferred"
_UNIT = 256.0  # large, so that rounding the sum with a bias leaves a weight's digits whole
# The layer's output is replaced by these, to see how the model goes on to scale or cap logits.
_PROBE = (0.0, 2.0**-12, 2.0**14, -8.0, 24.0)


class Deferred:
    """One pass's `states` before the output layer, and that layer as a `weight` and a `bias`."""

    states: Tensor
    weight: Tensor
    bias: Tensor


def defer_logits(model: nn.Module) -> None:
    """Let a model take `DEFER_LOGITS`. PEFT calls the model in it without that one's hooks."""
    if (inner := transformers_model(model)) is None:
        return
    for outer in (model, unwrapped(model), base_model(model), inner):
        if _open not in outer._forward_pre_hooks.values():
            outer.register_forward_pre_hook(_open, with_kwargs=True)
            outer.register_forward_hook(_close, always_call=True)


def _open(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    if DEFER_LOGITS not in kwargs:
        return None
    head = transformers_model(module).get_output_embeddings()
    if head is not None and kwargs[DEFER_LOGITS] and kwargs.get("labels") is None:
        if _take_states not in head._forward_pre_hooks.values():
            head.register_forward_pre_hook(_take_states)
            head.register_forward_hook(_take_weights)
        vars(module)[_STATE] = head
        vars(head)[_STATE] = Deferred()
    return args, {name: value for name, value in kwargs.items() if name != DEFER_LOGITS}


def _close(module: nn.Module, args: Any, output: Any) -> None:
    if _STATE in vars(module):
        deferred = vars(vars(module).pop(_STATE)).pop(_STATE)
        if output is not None and hasattr(deferred, "weight"):
            output["attentions"] = (deferred,)  # an own field would not survive DDP


def _is_plain(head: Any) -> bool:
    """Whether its weight is all there is to it, and stays in place after the pass."""
    is_linear = type(head) is nn.Linear and "forward" not in vars(head)
    is_whole = is_linear and type(head.weight) is nn.Parameter and not hasattr(head.weight, "ds_id")
    return is_whole and not getattr(head, "_is_fsdp_managed_module", False)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _take_states(head: nn.Module, args: tuple[Tensor, ...]) -> Any:
    """A layer that is sharded, quantised or adapted is asked for its weights, by unit vectors.

    Either way it runs once, and on the states, as DDP and FSDP expect.
    """
    if (deferred := vars(head).get(_STATE)) is None:
        return None
    deferred.states = states = args[0]
    origin = states[0, :1] * 0
    if _is_plain(head):
        return (origin[None],)
    units = torch.eye(states.shape[-1], dtype=states.dtype, device=states.device) * _UNIT
    return (torch.cat([origin, units])[None],)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _take_weights(head: Any, args: Any, output: Tensor) -> Tensor | None:
    if (deferred := vars(head).get(_STATE)) is None:
        return None
    deferred.bias = bias = output[0, 0]
    is_plain = output.shape[1] == 1
    deferred.weight = head.weight.to(bias.dtype) if is_plain else (output[0, 1:] - bias).T / _UNIT
    probe = on_device(np.resize(np.array(_PROBE, np.float32), len(bias)), bias.device)
    return probe + bias.float()[None, None, None] * 0  # four axes, so never taken for logits


def scored_logprobs(
    outputs: Any,
    batch: Batch,
    *,
    temperature: float = 1.0,
    entropy: bool = False,
    entropy_gradient: bool = True,
    among: Tensor | None = None,
) -> Tensor:
    """A row with a value for each of `batch.packed_rows.scored`, and with `entropy` a second.

    `among` has the ids that each token was drawn among, padded with -1.
    """
    fields, rows = fields_of(outputs), batch.packed_rows
    if not isinstance(logits := fields.get("logits"), Tensor) or rows is None:
        raise SettingsError(
            "Losses by token need the model's output with its logits, and a loader's batch. Pass "
            "model(**batch) itself, without a fused loss."
        )
    layer: Any = next(iter(fields.get("attentions") or ()), None)
    is_deferred = isinstance(layer, Deferred)
    # PEFT's prompt tuning puts tokens before the batch's.
    width = batch["input_ids"].shape[1]
    values = layer.states[:, -width:].to(logits.device) if is_deferred else logits
    places, before, copies = rows.distinct_scored
    if among is not None:
        if len(among) != len(copies):
            raise SettingsError(
                f"There are candidates for {len(among):,} tokens, but the batch scores "
                f"{len(copies):,}. Give those of its sample_ids, in their order."
            )
        places, before, copies = places[copies], before[copies], np.arange(len(copies))
    if rows.targets is None:
        ids = batch["input_ids"]
        ids = ids.to(logits.device, non_blocking=ids.is_pinned())
        targets = ids.flatten().index_select(0, on_device(places, logits.device))
    else:
        targets = on_device(rows.targets.ravel()[places], logits.device)

    project = _projection(layer, logits) if is_deferred else Tensor.float
    step = partial(_chunk_logprobs, project, temperature, entropy, entropy_gradient)
    if values.requires_grad or (is_deferred and layer.weight.requires_grad):
        step = partial(checkpoint, step, use_reentrant=False, preserve_rng_state=False)
    columns = [_at_places(values, before, batch), targets]
    columns += [] if among is None else [among.to(logits.device)]
    size = min(max(len(targets) * _LOGITS_A_TOKEN // logits.shape[-1], _LEAST_CHUNK), _CHUNK)
    chunks = zip(*(each.split(size) for each in columns), strict=True)
    found = torch.cat([step(*chunk) for chunk in chunks], 1)
    if is_deferred:  # DDP and FSDP begin their backward pass at the model's output
        found = found + logits.flatten()[0]
    return found.index_select(1, on_device(copies, found.device))


def _at_places(values: Tensor, places: np.ndarray, batch: Batch) -> Tensor:
    """From values for all of a batch's positions, or for those in its `logits_to_keep`."""
    shape = batch["input_ids"].shape
    rows, columns = on_device(np.stack(np.divmod(places, shape[1])), values.device)
    kept: Any = batch.get("logits_to_keep")
    # A trainer asks for one position more, which comes last.
    is_cut = values.shape[1] != shape[1]
    if (values.ndim, len(values)) != (3, shape[0]) or (
        is_cut and (kept is None or values.shape[1] - len(kept) not in (0, 1))
    ):
        raise SettingsError(
            f"The logits have {values.shape[1]} positions, which do not fit this batch of "
            f"{shape[1]}. Pass the batch that the model was given."
        )
    if is_cut:
        columns = torch.searchsorted(kept.to(values.device, non_blocking=kept.is_pinned()), columns)
    return values.flatten(0, 1).index_select(0, rows * values.shape[1] + columns)


def _projection(layer: Deferred, probed: Tensor) -> Any:
    """From states to logits. What the model did to the probe is done to them."""
    found = probed.detach().flatten().double().cpu().numpy()
    given, scale = np.resize(_PROBE, len(found)), found[1] / _PROBE[1]
    cap = found[2] if found[2] < 0.9 * scale * _PROBE[2] else None
    expected = given * scale if cap is None else cap * np.tanh(given * scale / cap)
    if not np.allclose(found, expected, rtol=1e-2, atol=1e-6):
        raise UnsupportedModelError(
            "This model changes its logits by more than a factor and a soft cap, so they cannot be "
            f"made in chunks. Call model(**{{**batch, {DEFER_LOGITS!r}: False}}) to get them all."
        )
    weight, bias = layer.weight[: len(found)], layer.bias[: len(found)]

    def project(states: Tensor) -> Tensor:
        with torch.autocast(states.device.type, enabled=False):
            logits = nn.functional.linear(states.to(weight.dtype), weight, bias).float()
        if cap is not None:
            return torch.tanh(logits * float(scale / cap)) * float(cap)
        return logits if scale == 1 else logits * float(scale)

    return project


def _chunk_logprobs(
    project: Any,
    temperature: float,
    entropy: bool,
    entropy_gradient: bool,
    values: Tensor,
    targets: Tensor,
    among: Tensor | None = None,
) -> Tensor:
    logits = project(values)
    logprobs = (logits if temperature == 1 else logits / temperature).log_softmax(-1)
    own: Tensor = logprobs.gather(1, targets[:, None])[:, 0]
    if among is not None:
        others = logprobs.gather(1, among.clamp(min=0)).masked_fill(among < 0, -torch.inf)
        # A token with no candidates, such as one from a tool, keeps its plain probability.
        has_some = (among >= 0).any(1)
        own = own - others.where(has_some[:, None], 0).logsumexp(1) * has_some
    if not entropy:
        return own[None]
    least = torch.finfo(logprobs.dtype).min
    logprobs = logprobs if entropy_gradient else logprobs.detach()
    return torch.stack([own, -(logprobs.exp() * logprobs.clamp(min=least)).sum(1)])
