"""`vlmpack.pack_rollouts`: a step's rollouts as batches of trees."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal, overload

import torch
import torch.distributed as dist

from vlmpack.batch import Batch
from vlmpack.distributed.ranks import is_distributed
from vlmpack.errors import SettingsError, UnsupportedModelError
from vlmpack.loading.assembly import collate_options
from vlmpack.loading.options import LoadOptions
from vlmpack.loading.preparing import Preparation, prepare_model, row_length
from vlmpack.models import Family
from vlmpack.models.attention.packed import find_decoder, use_packed_attention
from vlmpack.models.output_layer import DEFER_LOGITS, defer_logits
from vlmpack.models.wrappers import device_of, transformers_model
from vlmpack.options import names_of, refuse_unknown
from vlmpack.planning import PlanSettings
from vlmpack.planning.left_out import LeftOut
from vlmpack.planning.settings import BY_LENGTH, PlanOptions
from vlmpack.rollouts.logprobs import ByRollout, token_logprobs
from vlmpack.rollouts.planning import Pass, find_trees, plan_passes, sizes_of, with_at_least
from vlmpack.rollouts.processed import RolloutCollator
from vlmpack.rollouts.reading import RolloutReader, kept_family
from vlmpack.rollouts.rollout import Rollout
from vlmpack.rollouts.sampled import with_sampled_media
from vlmpack.sources.media.options import MediaOptions

# The Loader's options that leave samples out, change them, or weigh their loss.
_NOT_FOR_ROLLOUTS = (
    *("max_sample_tokens", "max_sample_images", "samples_per_step", "on_error"),
    *("transform", "loss_reduction", "keep_columns", "logits"),
)
_FOR_A_LOSS = ("labels", "num_items_in_batch")


class RolloutBatches(Sequence[Batch]):
    """One step's batches on this rank, on the model's device. Iterate as often as you like.

    Each is collated when it is asked for, so only the batch in use takes the device's memory.
    """

    def __init__(
        self,
        rollouts: Sequence[Rollout],
        passes: Sequence[Pass],
        collator: RolloutCollator,
        model: torch.nn.Module,
        ready: Preparation,
        **fields: Any,
    ) -> None:
        self._rollouts, self._passes, self._collator = rollouts, passes, collator
        self._model, self._family, self._fields = model, ready.family, fields
        self._device, self._keeps_logits = device_of(model), "logits" in ready.chosen
        self._config = getattr(transformers_model(model), "config", None)

    def __len__(self) -> int:
        return len(self._passes)

    @overload
    def __getitem__(self, index: int) -> Batch: ...
    @overload
    def __getitem__(self, index: slice) -> list[Batch]: ...
    def __getitem__(self, index: int | slice) -> Batch | list[Batch]:
        if isinstance(index, slice):
            return [self[at] for at in range(len(self))[index]]
        index = range(len(self))[index]
        place: dict[str, Any] = {"index": index, "ends_step": index == len(self) - 1}
        batch = self._collator.batch(self._passes[index], **place, **self._fields)
        batch, rows = self._collator.finish(batch), batch.packed_rows
        assert rows is not None
        rows.score([self._rollouts[at].scored for row in batch.sample_ids for at in row])
        arguments = {name: value for name, value in batch.items() if name not in _FOR_A_LOSS}
        if self._config is not None:
            arguments[DEFER_LOGITS] = True
        if self._keeps_logits:
            arguments["logits_to_keep"] = torch.from_numpy(rows.predicting_columns)
        batch = replace(batch, arguments=arguments, weights=None)
        return with_sampled_media(batch, self._config).to(self._device)

    def prepare(self, model: torch.nn.Module) -> None:
        """Let another model of the same kind, such as a reference, take these batches.

        Args:
            model: It is prepared in place, as the policy was.
        """
        if model is not self._model:
            prepared(model, self._family, {})

    @overload
    def logprobs(
        self, model: Any, *, temperature: float = ..., entropy: Literal[False] = ...
    ) -> ByRollout: ...
    @overload
    def logprobs(
        self, model: Any, *, temperature: float = ..., entropy: Literal[True]
    ) -> tuple[ByRollout, ByRollout]: ...
    def logprobs(
        self, model: Any, *, temperature: float = 1.0, entropy: bool = False
    ) -> ByRollout | tuple[ByRollout, ByRollout]:
        """`token_logprobs` of all the batches, in the order of the rollouts.

        It is meant for the old policy and the reference, under `torch.no_grad()`. With gradients,
        it holds the activations of all batches at once.

        Args:
            model: The policy, or another model of its kind, which is prepared first.
            temperature: What the logits are divided by.
            entropy: Also give the entropies.

        Returns:
            A tensor for each rollout, over its scored tokens. With `entropy`, two such lists.
        """
        self.prepare(model)
        found = [ByRollout([torch.empty(0)] * len(self._rollouts)) for _ in range(1 + entropy)]
        for batch in self:
            how: dict[str, Any] = {"temperature": temperature, "entropy": entropy}
            own = token_logprobs(model(**batch), batch, **how)
            for whole, values in zip(found, own if entropy else [own], strict=True):
                whole.zero = whole.zero + values.zero
                ids = (at for row in batch.sample_ids for at in row)
                for at, each in zip(ids, values, strict=True):
                    whole[at] = each
        return (found[0], found[1]) if entropy else found[0]


def pack_rollouts(
    rollouts: Iterable[Rollout],
    processor: Any,
    *,
    model: torch.nn.Module,
    max_tokens: int | None = None,
    equal_passes: bool = True,
    group: Any = None,
    dummy_image: bool = True,
    **options: Any,
) -> RolloutBatches:
    """Pack this rank's rollouts into trees, so that what they begin with is computed once.

        for batch in vlmpack.pack_rollouts(rollouts, processor, model=model):
            logprobs = vlmpack.token_logprobs(model(**batch), batch)

    Trees are found by content, in any order of the rollouts, and scored tokens are shared too.
    In a distributed job, every rank must call this, and all get equally many batches.

    Args:
        rollouts: The step's rollouts. `batch.sample_ids` are places in this list.
        processor: The processor that made the prompts' ids or, for text, the tokenizer.
        model: The policy, inside any wrappers. It is prepared in place, as by `Loader`.
        max_tokens: The tokens in a row. By default 4,096, or twice the longest rollout.
        equal_passes: False lets a rank call this by itself.
        group: The process group of the data-parallel ranks, if that is not all of them.
        dummy_image: With several ranks, give a batch that lacks some kind of media a dummy, so
            that every rank runs the same encoders.
        **options: Those of `Loader` for budgets and batches, such as `max_images`, `batch_size`,
            `share_prefix` and `pixels`, and those of `load` for media, such as `fps`.

    Returns:
        A sequence of batches. In each, `num_label_tokens` counts the scored tokens and
        `num_samples` the rollouts of all ranks. A rank that has fewer rollouts than there are
        batches gets fillers, which have no `sample_ids`.

    Raises:
        BadRecordError: A rollout's media is unreadable, or does not fit its tokens.
        SettingsError: An option is unknown, or a rollout is longer than `max_tokens`.
    """
    groups = (PlanOptions, LoadOptions, MediaOptions)
    refuse_unknown(options, [name for name in names_of(*groups) if name not in _NOT_FOR_ROLLOUTS])
    rollouts = list(rollouts)
    ready = prepared(model, kept_family(processor), options)
    chosen: dict[str, Any] = dict(ready.chosen) | {"logits": "all", "pin_memory": False}
    if "share_prefix" in chosen:
        chosen["share_prefix"] = True
    chosen |= {name: value for name, value in options.items() if value is not None}
    plan, load, media = ({k: chosen[k] for k in names_of(g) if k in chosen} for g in groups)
    family = ready.family
    items = RolloutReader(family, **media).items(rollouts)
    if any(rollout.processed for rollout in rollouts):
        load["uint8"] = False

    ranks = dist.get_world_size(group) if equal_passes and is_distributed() else 1
    kinds = {part.layout.kind for item in items for part in item.media}
    scored = sum(int(rollout.scored.sum()) for rollout in rollouts)
    steps = _from_all((kinds, scored, len(rollouts)), ranks, group)
    dummies = family.dummies(set().union(*(own for own, _, _ in steps)))
    sizes = sizes_of(items)
    longest = int(sizes.tokens.max(initial=0))
    if max_tokens is None:
        usual = row_length(model, None, options)
        max_tokens = usual * max(-(-(2 * longest + dummies.room) // usual), 1)
    settings = PlanSettings(max_tokens=max_tokens, **plan)
    settings = settings.with_fixed_rope(family.needs.fixed_rope_length, longest)
    if ranks > 1 and dummy_image:
        settings = settings.with_dummies(dummies)
    try:
        LeftOut(sizes, settings).refuse_any()
    except SettingsError as error:
        raise SettingsError(str(error).replace("sample", "rollout")) from None

    trees = find_trees(items, family, settings)
    passes = plan_passes(trees, settings)
    if (most := max(_from_all(len(passes), ranks, group))) > len(passes):
        trees = with_at_least(most * settings.batch_size, trees, items, family)
        settings = replace(settings, grad_accum=most)
        passes = plan_passes(trees, settings)
    if settings.strategy == BY_LENGTH:
        passes = [[[tree] for row in rows for tree in row] or [[]] for rows in passes]
    how, length = collate_options(family, settings, LoadOptions(**load))
    return RolloutBatches(
        rollouts,
        passes if any(count for _, _, count in steps) else [],
        RolloutCollator(family, how),
        model,
        ready,
        length=length,
        world_size=ranks,
        num_label_tokens=sum(tokens for _, tokens, _ in steps),
        num_samples=sum(count for _, _, count in steps),
    )


def prepared(model: torch.nn.Module, family: Family, options: dict[str, Any]) -> Preparation:
    """As by a loader, but FlashAttention gives way to trees, as they save far more here."""
    ready = prepare_model(model, family, options)
    decoder, is_open = find_decoder(model), not options.keys() & {"share_prefix", "strategy"}
    if is_open and decoder is not None and "flash" in str(decoder.config._attn_implementation):
        with suppress(UnsupportedModelError):
            use_packed_attention(model)
            ready = prepare_model(model, family, options)
    defer_logits(model)
    return ready


def _from_all(own: Any, ranks: int, group: Any) -> list[Any]:
    found = [own] * ranks
    if ranks > 1:
        dist.all_gather_object(found, own, group=group)
    return found
