"""`vlmpack.verify`: the order of the checks, and how their findings become one result."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import torch

from vlmpack.batch import Batch
from vlmpack.errors import SettingsError, UnsupportedModelError
from vlmpack.loading.indexed.loader import Loader
from vlmpack.models import Family
from vlmpack.models.calling import Forward
from vlmpack.models.guards import ForOwnLoss
from vlmpack.models.row_tensors import IGNORE_INDEX, LABEL_LOGITS
from vlmpack.verification import causes
from vlmpack.verification.experiments import Trial
from vlmpack.verification.inputs import audio_faults, pixel_faults, token_faults, with_batch_pixels
from vlmpack.verification.labels import label_faults, loss_faults, targets_of
from vlmpack.verification.reference import PIXEL_KEYS, BatchSample, ModelInputs, samples_of
from vlmpack.verification.result import (
    FailedCheck,
    Fault,
    GradientChanges,
    LogitChanges,
    Verification,
)
from vlmpack.verification.runner import Runner
from vlmpack.verification.step import compare_step, gradient_faults

_FURTHER_BATCHES = 32


def verify(
    model: torch.nn.Module,
    loader: Loader,
    *,
    batches: int = 2,
    prepare: Callable[[Batch], ModelInputs] | None = None,
    tolerance: float | None = None,
    forward: Forward | None = None,
) -> Verification:
    """Check that a model gives each sample of a packed batch what it gives that sample alone.

        result = vlmpack.verify(model, loader)
        if not result:
            raise SystemExit(result)

    It compares logits in eval mode, and then the gradients of a training step with dropout off.
    That needs the memory of a step's activations, but none for gradients or an optimizer. The model
    with its gradients and modes, the loader and the random state are left as they were. No other
    rank is waited for, so one rank can verify alone.

    In 16 bits, a fault smaller than the rounding noise passes, unless it is in the tokens, pixels,
    labels or rotary positions. So does a fault in the gradients of under a quarter of the weights.
    On a GPU, float32 counts as 16 bits here, as convolutions round to TF32.

    Args:
        model: As you will train it, but before FSDP or ZeRO-3 shards it. PEFT, DDP and
            `torch.compile` may wrap it. Autocast applies if you call `verify` inside it.
        loader: Your `Loader`, whose batch size, padding, `varlen` and `uint8` are what is tested.
            Its `transform` is left out, and a drawn prompt is the longest one. For a stream, `load`
            one shard and use the same settings.
        batches: How many to compare: the first ones in which samples share a row.
        prepare: Whatever your loop does to a batch between `batch.to(device)` and the model.
        tolerance: Replaces the logits' tolerance, which is measured from rounding noise.
        forward: `forward(model, batch)` calls a model that has arguments of its own, and returns
            logits, or logits and the loss. A sample alone has no `position_ids` and no `labels`.

    Returns:
        The result, which is true if it passed.

    Raises:
        SettingsError: The model is sharded, or an argument cannot work.
        UnsupportedModelError: The model fails even on a sample alone.
    """
    if not isinstance(loader, Loader):
        raise SettingsError(
            f"verify needs a vlmpack.Loader, not a {type(loader).__name__}. For a stream, load one "
            "of its shards with vlmpack.load, and verify a Loader with the same settings."
        )
    if not isinstance(batches, int) or batches < 1:
        raise SettingsError(f"batches must be 1 or more, not {batches!r}.")
    if tolerance is not None and not 0 < tolerance < math.inf:
        raise SettingsError(f"tolerance must be a number above 0, not {tolerance!r}.")
    runner, family = Runner(model, forward), loader.family
    findings = causes.adapter_faults(runner)
    measurements: list[LogitChanges] = []
    reasons: dict[str, int] = {}
    steps: list[Callable[[], GradientChanges | FailedCheck]] = []
    step = None
    with runner.evaluating():
        chosen = _peek(loader, batches)
        for batch in chosen:
            samples = list(samples_of(batch, replace(loader.data, family=family)))
            reasons |= {s.without_processor: s.id for s in samples if s.without_processor}
            arguments = _on_cpu((prepare or dict)(batch.to(runner.device)))
            found, trial = _examine(runner, family, samples, arguments, tolerance)
            findings += found
            if trial:
                measurements.append(measured := trial.measurement(batch.sample_ids))
                steps += _step_on(batch, arguments, trial, measured.tolerance, runner, family)
        if not any(_shares_a_row(batch, loader) for batch in chosen):
            findings.append(causes.NO_SHARED_ROW)
        if steps and not findings:
            if isinstance(outcome := steps[0](), FailedCheck):
                findings.append(outcome)
            else:
                findings += gradient_faults(step := outcome)

    notes = [
        f"Sample {sample_id} was compared with vlmpack's own lone row, because {reason}."
        for reason, sample_id in reasons.items()
    ]
    if loader.settings.share_prefix and not any(batch.shares_prefix for batch in chosen):
        notes.append("No prefix is shared in this rank's first batches, so that was not tested.")
    if loader.options.transform is not None:
        notes.append("The loader's image transform was left out.")
    if step and step.tolerance >= 1:
        notes.append("Rounding noise is as large as the gradients. Use float32 to compare them.")
    first_of: dict[Fault, FailedCheck] = {}
    for finding in findings:
        first_of.setdefault(finding.fault, finding)
    return Verification(
        model=type(runner.model).__name__,
        attention=runner.attention,
        dtype=str(runner.dtype).removeprefix("torch."),
        device=str(runner.device),
        findings=tuple(first_of.values()),
        measurements=tuple(measurements),
        notes=tuple(notes),
        step=step,
    )


def _step_on(
    batch: Batch,
    arguments: ModelInputs,
    trial: Trial,
    tolerance: float,
    runner: Runner,
    family: Family,
) -> Iterator[Callable[[], GradientChanges | FailedCheck]]:
    targets = targets_of(arguments, family)
    if targets is not None and (targets != IGNORE_INDEX).any():
        is_plain = not isinstance(batch["labels"], ForOwnLoss)  # no loss weights and no pairs
        how: dict[str, Any] = {"own_loss": is_plain, "logit_tolerance": tolerance}
        yield partial(compare_step, runner, arguments, targets, trial.samples, **how)


def _on_cpu(arguments: Any) -> ModelInputs:
    if "input_ids" not in getattr(arguments, "keys", tuple)():
        raise SettingsError(
            "prepare must return the model's arguments, with input_ids, but it returned a "
            f"{type(arguments).__name__} without them."
        )
    given = {name: value for name, value in arguments.items() if value is not None}
    return {name: v.cpu() if isinstance(v, torch.Tensor) else v for name, v in given.items()}


def _examine(
    runner: Runner,
    family: Family,
    samples: Sequence[BatchSample],
    batch: ModelInputs,
    tolerance: float | None,
) -> tuple[list[FailedCheck], Trial | None]:
    # Samples are compared at every token, and the batch as it was given only by its loss.
    given, batch = batch, {name: v for name, v in batch.items() if name not in LABEL_LOGITS}
    if found := list(token_faults(samples, batch, family.tokenizer)):
        return found, None  # with other tokens, everything else would differ too
    wrong_labels = list(label_faults(samples, batch, family))
    found = [*pixel_faults(samples, batch), *wrong_labels]
    if wrong_audio := list(audio_faults(samples, batch)):
        return found + wrong_audio, None
    if wrong_labels:  # they may be out of the vocabulary's range
        batch = {name: value for name, value in batch.items() if name != "labels"}
    if any(key in s.alone for key in PIXEL_KEYS if key not in batch for s in samples):
        return found, None

    try:
        alone = {s: runner.alone(s.alone) for s in with_batch_pixels(samples, batch)}
    except UnsupportedModelError as error:
        remedy = causes.unsupported_reason(runner, family) or causes.lone_failure_remedy(runner)
        raise UnsupportedModelError(f"A sample fails even alone. {error}\n{remedy}") from error
    for sample, output in alone.items():
        if not output.finite:
            evidence = f"The logits of sample {sample.id} hold NaN or infinity even when alone."
            remedy = "Check the weights, and use bfloat16 or float32 in place of float16."
            found.append(FailedCheck(fault="inconclusive", evidence=evidence, remedy=remedy))
            return found, None

    tried: ModelInputs = batch
    try:
        packed = runner.run(batch, targets_of(batch, family))
        if not wrong_labels and any(name in given for name in LABEL_LOGITS):
            packed = replace(packed, loss=runner.run(tried := given).loss)
        failure = None if packed.finite else "its logits hold NaN or infinity."
    except UnsupportedModelError as error:
        failure = str(error)
    if failure is not None:
        evidence = f"Each sample runs alone, but the batch doesn't: {failure}"
        remedy = causes.failure_remedy(tried, runner)
        return [*found, FailedCheck(fault="mismatch", evidence=evidence, remedy=remedy)], None
    trial = Trial(runner, family, batch, packed, alone, tolerance)
    return [*found, *loss_faults(packed, batch, runner.precision), *trial.findings()], trial


def _shares_a_row(batch: Batch, loader: Loader) -> bool:
    """Whether a row holds several samples. Unpacked, whether the batch holds several branches."""
    if not loader.options.packs(loader.settings):
        return sum(map(len, batch.leaves)) > 1
    return any(len(row) > 1 for row in batch.sample_ids)


def _peek(loader: Loader, count: int) -> list[Batch]:
    """Early batches of the epoch, preferring those where samples share a prefix, or else a row.

    This neither moves the loader nor waits for other ranks.
    """
    best = 2 if loader.settings.share_prefix else 1
    by_merit: list[list[Batch]] = [[], [], []]
    # A transform is left out because the processor's pixels are those of the untouched image.
    batches = loader.peek(replace(loader.options, transform=None))
    for batch in islice(batches, count + _FURTHER_BATCHES):
        alike = by_merit[_shares_a_row(batch, loader) + batch.shares_prefix]
        if any(batch.sample_ids) and len(alike) < count:
            alike.append(batch)
        if len(by_merit[best]) == count:
            break
    return (by_merit[2] + by_merit[1])[:count] or by_merit[0]
