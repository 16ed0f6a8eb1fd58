"""Once an experiment has shown a fault, find its likely cause and the remedy."""

from collections.abc import Sequence
from typing import Any

import torch

from vlmpack.errors import UnsupportedModelError
from vlmpack.models import Family
from vlmpack.models.attention.isolation import UNPACKED_REMEDY, check_adapters, needs_of
from vlmpack.models.guards import ForPreparedModel
from vlmpack.models.row_tensors import TYPE_KEYS
from vlmpack.packed_rows import PACKED_ROWS
from vlmpack.verification.reference import FEATURES, PIXEL_KEYS, BatchSample, ModelInputs
from vlmpack.verification.result import FailedCheck
from vlmpack.verification.runner import Runner

POSITIONS_REMEDY = (
    "Pass the batch's position_ids to the model as they are, through every wrapper. They restart "
    "at each sample, and for Qwen-VL they are 4 x rows x length."
)
_PREPARE = "Shared prefixes and recurrent layers need model = vlmpack.use_packed_attention(model)."
_PASS_ALL = "Give the model every argument of the batch as it is."


def first_without_restart(batch: ModelInputs, samples: Sequence[BatchSample]) -> BatchSample | None:
    """The first sample whose positions do not restart at its first token and then rise by 1."""
    positions = batch.get("position_ids", torch.arange(batch["input_ids"].shape[1])[None])
    text = positions[0] if positions.ndim == 3 else positions
    is_start = text.diff(prepend=text[:, :1]) != 1
    for sample in samples:
        if not sample.part_of(is_start)[0] or (sample.part_of(text).diff() != 1).any():
            return sample
    return None


def leak_remedy(
    runner: Runner, family: Family, batch: ModelInputs, samples: Sequence[BatchSample]
) -> str:
    if (refusal := unsupported_reason(runner, family)) is not None:
        return refusal
    if _has_recurrent_layers(runner) and "vlmpack" not in runner.attention:
        return _PREPARE
    if runner.has_own_forward:
        return (
            "Make forward and the model's attention follow position_ids: a token may attend only "
            "to its own sample, which starts at the latest position 0."
        )
    mask = batch.get("attention_mask")
    if mask is not None:
        return (
            "Pass no attention_mask: with one, transformers stops reading the samples' boundaries "
            "from position_ids, and eager attention adds a boolean 4-D mask instead of applying it."
        )
    if batch.get("use_cache") is not False:
        return (
            "Pass the batch's use_cache=False: with a cache, which is on by default, transformers "
            "stops reading the samples' boundaries from position_ids."
        )
    positions = batch.get("position_ids")
    lost_axis = family.grid_positions and (positions is None or positions.shape[:-2] != (4,))
    if lost_axis or first_without_restart(batch, samples) is not None:
        return POSITIONS_REMEDY
    if "flash" in runner.attention and not batch.keys() & {PACKED_ROWS, "cu_seq_lens_q"}:
        return f"FlashAttention needs the batch's {PACKED_ROWS}. {_PASS_ALL}"
    return (
        "The batch marks its samples' boundaries, so the model or a wrapper ignores them. "
        "position_ids and use_cache=False must reach the language model, with no attention_mask "
        "or cache made on the way, and a custom attention must use them or cu_seq_lens_q. "
        f"{UNPACKED_REMEDY}, if that cannot be done."
    )


def _has_recurrent_layers(runner: Runner) -> bool:
    config: Any = getattr(runner.model, "config", None)
    return hasattr(config, "get_text_config") and needs_of(config).packed_attention


def unsupported_reason(runner: Runner, family: Family) -> str | None:
    """Why the family would refuse this model by its configuration, if it would."""
    config = getattr(runner.model, "config", None)
    try:
        check_adapters(runner.model)
        if hasattr(config, "get_text_config"):
            family.for_model(config)
    except UnsupportedModelError as error:
        return f"{str(error).rstrip('.')}."
    return None


def adapter_faults(runner: Runner) -> list[FailedCheck]:
    """From the configuration, as an untrained adapter may not move the logits yet."""
    try:
        check_adapters(runner.model)
    except UnsupportedModelError as error:
        evidence = "The model's adapter takes each row to be one sample."
        return [FailedCheck(fault="leak", evidence=evidence, remedy=f"{error}.")]
    return []


def lone_failure_remedy(runner: Runner) -> str:
    if runner.has_own_forward:
        return "Let forward do without position_ids and labels, and for text without pixel_values."
    return (
        "Use the processor that belongs to the model. If the model has arguments of its own, pass "
        "forward, a function of the model and a batch."
    )


def failure_remedy(batch: ModelInputs, runner: Runner) -> str:
    """The remedy where the model runs on each sample, but breaks on the batch."""
    needs_preparing = isinstance(batch.get("position_ids"), ForPreparedModel)
    if needs_preparing and "vlmpack" not in runner.attention:
        return _PREPARE
    if "logits_to_keep" in batch:
        return (
            'This model does not take logits_to_keep and shift_labels. Leave out logits="labels".'
        )
    return f"{_PASS_ALL} If memory ran out, verify with a smaller max_tokens."


def explain_difference(
    evidence: str, batch: ModelInputs, samples: Sequence[BatchSample], wrong: Sequence[BatchSample]
) -> FailedCheck:
    """Explain a difference that is not a leak, from the arguments and the samples affected."""
    for key in TYPE_KEYS:
        for sample in wrong:
            expected = sample.alone.get(key)
            if expected is not None and key in sample.unpacked:
                found = sample.part_of(batch[key]) if key in batch else 0
                if (found != expected[0]).any():
                    evidence += f" The batch's {key} are not the processor's."
                    return FailedCheck(fault="tokens", evidence=evidence, remedy=_PASS_ALL)
    if all(FEATURES in sample.alone for sample in wrong) and len(wrong) < len(samples):
        return FailedCheck(
            fault="audio",
            evidence=f"{evidence} Only samples with audio are affected.",
            remedy=f"{_PASS_ALL} The audio encoder must treat each clip by itself. Gemma 3n's and "
            "Qwen3-Omni's do so once you give the loader model=model.",
        )
    with_images = [sample for sample in samples if sample.alone.keys() & PIXEL_KEYS]
    # Where the samples with images are also the later ones of their rows, either may be the cause.
    later = [sample for sample in samples if sample.places[-1] >= len(sample.places)]
    if list(wrong) == later and later != with_images:
        return FailedCheck(
            fault="positions",
            evidence=f"{evidence} Only the first sample of a row is right, so the model goes by "
            "a token's place in the row.",
            remedy="Make the model number its tokens by the batch's position_ids.",
        )
    if set(wrong) <= set(with_images) and list(wrong) != later:
        return FailedCheck(
            fault="pixels",
            evidence=f"{evidence} Only samples with images are affected.",
            remedy=f"{_PASS_ALL} The vision tower must treat each image by itself, and its "
            "features must fill the image tokens in the batch's order.",
        )
    return FailedCheck(
        fault="mismatch",
        evidence=evidence,
        remedy="Look for a layer that depends on the whole batch or on the row's length, such as "
        "dynamic RoPE scaling, a capacity limit on experts or a random draw in eval mode.",
    )


def insensitive(planted_leak: float | None, tolerance: float) -> FailedCheck:
    if planted_leak is None:
        return NO_SHARED_ROW
    return FailedCheck(
        fault="inconclusive",
        evidence=f"A leak planted on purpose moves the logits by only {planted_leak:.1e}, within "
        f"the tolerance of {tolerance:.1e}, so a real one could go unseen.",
        remedy="Verify in float32, with trained weights and the default tolerance.",
    )


NO_SHARED_ROW = FailedCheck(
    fault="inconclusive",
    evidence="No row of this rank's first batches holds two samples, so packing was not tested.",
    remedy="Verify with a strategy that packs, a larger max_tokens or max_images, or more samples.",
)
