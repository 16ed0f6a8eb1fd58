"""Take a training step on a batch and on its samples alone, and compare the gradients.

It runs in train mode with dropout off, on new parameters that share the weights' memory, so that
the user's gradients and hooks are not touched.
"""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from vlmpack.errors import UnsupportedModelError
from vlmpack.models.modes import in_mode
from vlmpack.models.row_tensors import IGNORE_INDEX, LABEL_LOGITS
from vlmpack.verification.reference import BatchSample, ModelInputs
from vlmpack.verification.result import FailedCheck, GradientChanges
from vlmpack.verification.runner import Runner, is_plain_float, summed_cross_entropy

Gradients = dict[str, torch.Tensor]

_KEPT_VALUES = 4096  # of each weight's gradient; all of them would take the model's memory again
_LEAST_TOLERANCE = 1e-3
_NOISE_MARGIN = 5
_LARGEST_CHANGING_BUFFER = 2**16  # larger ones are quantised weights or tables
_RANDOM_SETTING = re.compile(r"dropout|drop_?(path|prob|rate)|layerdrop|jitter|neftune")
_REMEDY = (
    "Look for what runs only in training: gradient checkpointing that drops the batch's "
    "arguments, a kernel that is chosen by the mode, or a hook or backward function that mixes "
    'tokens. If it cannot be changed, train unpacked, with strategy="by-length".'
)


def compare_step(
    runner: Runner,
    batch: ModelInputs,
    targets: torch.Tensor,
    samples: Sequence[BatchSample],
    *,
    own_loss: bool,
    logit_tolerance: float,
) -> GradientChanges | FailedCheck:
    """The measured changes, or the reason why there are none.

    `targets` are the labels, aligned with their tokens. With `own_loss`, the batch is trained by
    the model's own loss, as a loop would, and otherwise by the cross-entropy of its logits.
    """
    count = float(batch.get("num_items_in_batch") or (targets != IGNORE_INDEX).sum())

    def lone_loss(sample: BatchSample) -> torch.Tensor:
        logits = runner.logits(runner.call(runner.lone_arguments(sample.alone)), sample.alone)
        return summed_cross_entropy(logits, sample.part_of(targets)[None]) / count

    def packed_loss() -> Any:
        # A mixture of experts' balancing loss depends on the whole batch, by design.
        fields = runner.call(batch) if own_loss else {}
        if fields.get("loss") is not None and fields.get("aux_loss") is None:
            return fields["loss"]
        del fields
        bare = {name: v for name, v in batch.items() if name not in ("labels", *LABEL_LOGITS)}
        return summed_cross_entropy(runner.logits(runner.call(bare), bare), targets) / count

    lone = [partial(lone_loss, s) for s in samples if (s.part_of(targets) != IGNORE_INDEX).any()]
    with in_mode(runner.model, training=True), _without_randomness(runner.model):
        try:
            expected = _gradients(runner, lone)
            with runner.jittered():
                jittered = _gradients(runner, lone)
            if not expected or not _are_finite(expected):
                raise UnsupportedModelError("Its gradients are missing, NaN or infinite.")
        except UnsupportedModelError as error:
            return FailedCheck(
                fault="inconclusive",
                evidence=f"A training step fails even on a sample alone. {error}",
                remedy="Verify the model as it will be trained, with any LoRA and gradient "
                "checkpointing, and in bfloat16 or float32 in place of float16.",
            )
        try:
            found = _gradients(runner, [packed_loss])
            if not _are_finite(found):
                raise UnsupportedModelError("Its gradients hold NaN or infinity.")
        except UnsupportedModelError as error:
            return FailedCheck(
                fault="gradients",
                evidence=f"Each sample trains alone, but the batch doesn't. {error}",
                remedy=f"If memory ran out, verify with a smaller max_tokens. {_REMEDY}",
            )
    # Coarse rounding throws single gradients far off: sums over all tokens, and those of an
    # expert that loses a token. Then the worst quarter of the weights is passed over.
    share = 0.75 if runner.precision > torch.finfo(torch.float32).eps else 1.0
    difference, weight = _distance(found, expected, share)
    noise, _ = _distance(jittered, expected, share)
    tolerance = max(_LEAST_TOLERANCE, _NOISE_MARGIN * noise, logit_tolerance)
    return GradientChanges(difference=difference, weight=weight, noise=noise, tolerance=tolerance)


def gradient_faults(changes: GradientChanges) -> Iterator[FailedCheck]:
    if changes.difference > changes.tolerance:
        yield FailedCheck(
            fault="gradients",
            evidence=f"The logits are right in eval mode, but after a training step the gradient "
            f"of {changes.weight} differs from the samples' alone by {changes.difference:.1e}.",
            remedy=_REMEDY,
        )


def _are_finite(gradients: Gradients) -> bool:
    return all(each.isfinite().all() for each in gradients.values())


def _distance(found: Gradients, expected: Gradients, share: float) -> tuple[float, str]:
    """The relative RMS difference that a `share` of the gradients stay within, and whose it is."""
    sizes = {name: _rms(each) for name, each in expected.items()}
    # Some gradients are 0 but for rounding, such as that of the keys' bias.
    floor = torch.tensor([size for size in sizes.values() if size] or [1.0]).median().item()
    errors = {name: _rms(found.get(name, 0) - expected.get(name, 0)) for name in expected | found}
    ranked = sorted(
        (error / max(sizes.get(name, 0), floor), name)
        for name, error in errors.items()
        if error or sizes.get(name)  # half of a new LoRA's gradients are 0
    )
    return ranked[math.ceil(share * len(ranked)) - 1] if ranked else (0.0, "")


def _rms(values: Any) -> float:
    return float(values.double().square().mean().sqrt())


def _gradients(runner: Runner, losses: Sequence[Callable[[], torch.Tensor]]) -> Gradients:
    """Evenly spaced values of each weight's gradient, summed over the losses."""
    sums: Gradients = {}

    def keep(name: str, weight: Any) -> None:
        values, weight.grad = weight.grad.to_dense().flatten(), None
        stride = len(values) // _KEPT_VALUES | 1  # odd, so that it doesn't follow one column
        sums[name] = sums.get(name, 0) + values[::stride].float().cpu()

    with _stand_ins(runner.model) as weights, torch.enable_grad():
        for name, weight in weights.items():
            weight.register_post_accumulate_grad_hook(partial(keep, name))
        for loss_of in losses:
            loss = loss_of()
            try:
                with torch.autocast(runner.device.type, enabled=False):
                    loss.backward()
            except Exception as error:  # a model can raise anything
                raise UnsupportedModelError(
                    f"The backward pass raised {type(error).__name__}: {error}"
                ) from error
    return sums


@contextmanager
def _stand_ins(model: nn.Module) -> Iterator[dict[str, nn.Parameter]]:
    """New parameters on the memory of the trainable ones, or of all if none is, by name.

    The user's keep their gradients, and their hooks don't run, by which DDP would wait for other
    ranks or an optimizer would step. Buffers that training may change are copied.
    """
    named = {name: w for name, w in model.named_parameters() if is_plain_float(w) and w.numel()}
    trained = {name: w for name, w in named.items() if w.requires_grad} or named
    new = {name: nn.Parameter(weight.detach()) for name, weight in trained.items()}
    by_id = {id(trained[name]): weight for name, weight in new.items()}
    with ExitStack() as undo:
        undo.callback(torch.clear_autocast_cache)
        for module in model.modules():
            for name, weight in module._parameters.items():
                if id(weight) in by_id:
                    _replace(module._parameters, name, by_id[id(weight)], undo)
            for name, buffer in module._buffers.items():
                is_saved = name not in module._non_persistent_buffers_set
                if buffer is not None and is_saved and buffer.numel() <= _LARGEST_CHANGING_BUFFER:
                    _replace(module._buffers, name, buffer.clone(), undo)
        yield new


@contextmanager
def _without_randomness(model: nn.Module) -> Iterator[None]:
    """No dropout and no batch statistics, which differ between any two batches, packed or not."""
    with ExitStack() as undo:
        for module in model.modules():
            for name, value in vars(module).items():
                if isinstance(value, float) and _RANDOM_SETTING.search(name):
                    _replace(vars(module), name, 0.0, undo)
            if isinstance(module, nn.modules.dropout._DropoutNd):
                _replace(vars(module), "p", 0.0, undo)
            if isinstance(module, nn.modules.batchnorm._NormBase):
                _replace(vars(module), "training", False, undo)
        yield


def _replace(values: dict[str, Any], name: str, value: Any, undo: ExitStack) -> None:
    undo.callback(values.__setitem__, name, values[name])
    values[name] = value
