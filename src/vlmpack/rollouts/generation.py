"""`vlmpack.generate_shared`: transformers' sampling, with each distinct prompt prefilled once."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers.cache_utils import DynamicLayer

from vlmpack.batch import Arguments
from vlmpack.distributed.ranks import is_distributed
from vlmpack.errors import SettingsError, UnsupportedModelError
from vlmpack.models import CollateOptions, Item
from vlmpack.models.attention.flash import TWO_WAY
from vlmpack.models.attention.isolation import check_adapters
from vlmpack.models.attention.joined_videos import NEWLINES
from vlmpack.models.modes import in_mode
from vlmpack.models.options import PixelMode
from vlmpack.models.row_tensors import FRACTIONS, TYPE_KEYS, VARLEN
from vlmpack.models.wrappers import device_of, is_sharded, transformers_model, unwrapped
from vlmpack.options import names_of
from vlmpack.packed_rows import PACKED_ROWS
from vlmpack.rollouts.packing import prepared
from vlmpack.rollouts.processed import RolloutCollator
from vlmpack.rollouts.reading import RolloutReader, kept_family
from vlmpack.rollouts.rollout import Rollout
from vlmpack.rollouts.sampled import with_sampled_media
from vlmpack.sources.media.options import MediaOptions

_FOR_ATTENTION = ("position_ids", FRACTIONS, PACKED_ROWS, TWO_WAY, *VARLEN)
_FOR_TRAINING = ("labels", "use_cache", "num_items_in_batch", *_FOR_ATTENTION)
_BY_TOKEN = ("input_ids", "attention_mask", *TYPE_KEYS, "cross_attention_mask")
_ROOM = 64  # tokens
_CACHES = ("cache", "past_key_values", "cache_params")
# These ask for more than drawing token after token.
_LEFT_TO_TRANSFORMERS = (
    *("assistant_model", "prompt_lookup_num_tokens", "assistant_early_exit", "custom_generate"),
    *("return_dict_in_generate", "streamer", "prefill_chunk_size", "token_healing", *_CACHES),
    *("penalty_alpha", "dola_layers"),
)
_AS_ONE = ("num_beams", "num_return_sequences")


def generate_shared(
    model: Any,
    prompts: Iterable[Rollout],
    processor: Any,
    *,
    pixels: PixelMode = "fast",
    **settings: Any,
) -> Any:
    """`model.generate` for prompts with repeats, of which each distinct one is prefilled once.

        ids = vlmpack.generate_shared(model, [prompt] * 8, processor, do_sample=True)
        answers = ids[:, len(prompt.token_ids) :]

    The tokens are those that `model.generate` gives for the padded batch with the same seed, but
    for rounding. Dropout is off, and an answer that has ended costs nothing more. Settings that
    need more than sampling, such as beams, a static cache or `return_dict_in_generate`, go to
    `model.generate` with every row.

    Args:
        model: A transformers model, inside any wrappers. It is prepared in place, as by `Loader`.
        prompts: One for each answer. Equal ones are found by content, in any order.
        processor: The processor that made the prompts' ids or, for text, the tokenizer.
        pixels: `exact` calls the processor's own image code.
        **settings: Those of `model.generate`, and those of `load` for media, such as `fps`.

    Returns:
        A row for each prompt: the prompt, padded on the left to the longest, and then its answer.

    Raises:
        BadRecordError: A prompt's media is unreadable, or does not fit its tokens.
        SettingsError: There are no prompts.
    """
    if not (prompts := list(prompts)):
        raise SettingsError("There are no prompts to generate from.")
    ready = prepared(model, kept_family(processor), {})
    media = {name: settings.pop(name) for name in names_of(MediaOptions) if name in settings}
    items = RolloutReader(ready.family, **media).items(prompts)
    uint8 = ready.chosen["uint8"] and not any(prompt.processed for prompt in prompts)
    options = CollateOptions(pixels=pixels, uint8=uint8, unpacked=True)
    collator, inner = RolloutCollator(ready.family, options), transformers_model(model)

    def arguments_of(items: Sequence[Item]) -> Arguments:
        batch = collator.finish(collator.batch([[([0], item)] for item in items]))
        arguments = left_padded(batch.arguments, [item.encoded.tokens for item in items])
        batch = with_sampled_media(replace(batch, arguments=arguments), inner.config)
        return batch.to(device_of(model)).arguments

    generate: Any = unwrapped(model).generate
    with in_mode(model, training=False), torch.no_grad():
        if _has_own_generation(model) or not _only_samples(settings, inner.generation_config):
            # A copy of a stand-in is the usual tensor, which `generate` can repeat for its beams.
            plain = tree_map_only(Tensor, Tensor.clone, arguments_of(items))
            return generate(**plain, **settings)
        is_synced = settings.pop("synced_gpus", None)
        if is_synced is None:
            is_synced = is_distributed() and is_sharded(model)
        numbers: dict[Hashable, int] = {}
        order = [numbers.setdefault(_content(item), len(numbers)) for item in items]
        arguments = arguments_of(list(dict(zip(order, items, strict=True)).values()))
        ids, mask = arguments["input_ids"].clone(), arguments["attention_mask"]
        # `generate` would run the tower outside the forward pass, where FSDP has not gathered it.
        small = {n: v for n, v in arguments.items() if not n.startswith(("pixel_values", NEWLINES))}
        if (config := settings.get("generation_config")) is None:
            settings["use_cache"] = True
        else:  # transformers warns of a setting beside it
            settings["generation_config"] = config = copy(config)
            config.use_cache = True
        prefill = {"input_ids": ids, "custom_generate": partial(_prefill, arguments)}
        logits, state = generate(**settings | small | prefill)
        # A second call, as logits processors and stopping criteria are made for their rows.
        rows = torch.tensor(order, device=ids.device)
        decode = partial(_decode, logits[rows], state, rows, is_synced)
        whole = {"input_ids": ids[rows], "attention_mask": mask[rows], "custom_generate": decode}
        return generate(**settings | whole)


def left_padded(arguments: Mapping[str, Any], lengths: Sequence[int]) -> Arguments:
    """Those of a collated batch with one sample in a row, as `generate` takes them."""
    found = {name: value for name, value in arguments.items() if name not in _FOR_TRAINING}
    width = found["input_ids"].shape[1]
    gaps = width - torch.tensor(lengths)
    for name in found.keys() & _BY_TOKEN:
        rows = zip(found[name], gaps.tolist(), strict=True)
        found[name] = torch.stack([row[:width].roll(gap, 0) for row, gap in rows])
    return found | {"attention_mask": (torch.arange(width) >= gaps[:, None]).long()}


def _content(item: Item) -> Hashable:
    media = tuple((object() if part.key is None else part.key, part.layout) for part in item.media)
    return item.encoded.ids.tobytes(), item.encoded.scored.tobytes(), media


def _has_own_generation(model: Any) -> bool:
    """The PEFT methods that cannot be packed also keep something for each row in `generate`."""
    with suppress(UnsupportedModelError):
        check_adapters(model)
        return False
    return True


def _only_samples(settings: Mapping[str, Any], defaults: Any) -> bool:
    def value(name: str) -> Any:
        given = getattr(settings.get("generation_config"), name, None)
        found = (settings.get(name), given, getattr(defaults, name, None))
        return next((each for each in found if each is not None), None)

    return (
        all(value(name) is None or value(name) in (False, 0) for name in _LEFT_TO_TRANSFORMERS)
        and all(value(name) in (None, 1) for name in _AS_ONE)
        and value("cache_implementation") in (None, "dynamic")
    )


def _prefill(
    given: Arguments,
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **state: Any,
) -> tuple[Tensor, Arguments]:
    """Called by `generate`, which has made the positions and an empty cache."""
    state.pop("mm_encoder_outputs", None)
    arguments = model.prepare_inputs_for_generation(input_ids, is_first_iteration=True, **state)
    media = {name: value for name, value in given.items() if name not in _BY_TOKEN}
    state = {name: value for name, value in state.items() if name not in media}
    return _step(model, arguments | media | {"input_ids": given["input_ids"]}, state)


def _step(model: Any, arguments: Arguments, state: Arguments) -> tuple[Tensor, Arguments]:
    outputs = model(**arguments, return_dict=True)
    state = model._update_model_kwargs_for_generation(outputs, state, is_encoder_decoder=False)
    return outputs.logits[:, -1].to(arguments["input_ids"].device, torch.float32), state


def _decode(
    logits: Tensor,
    state: Arguments,
    rows: Tensor,
    is_synced: bool,
    model: Any,
    ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **_: Any,
) -> Tensor:
    """Tokens are drawn for all rows, as transformers draws them. The model runs on `live` ones."""
    state = _with_rows(model, state, rows)
    for layer in (each for name in _CACHES for each in getattr(state.get(name), "layers", ())):
        if type(layer) is DynamicLayer:
            layer.__class__ = _LayerWithRoom
    live = torch.arange(len(ids), device=ids.device)
    is_open, pad = torch.ones_like(live, dtype=torch.bool), generation_config._pad_token_tensor
    while True:
        scores = logits_processor(ids, logits)
        if generation_config.do_sample:
            tokens = torch.multinomial(scores.softmax(-1), 1)[:, 0]
        else:
            tokens = scores.argmax(-1)
        if pad is not None:
            tokens = tokens.where(is_open, pad.to(ids.device))
        ids = torch.cat([ids, tokens[:, None]], 1)
        is_open &= ~stopping_criteria(ids, None)
        kept = is_open[live].nonzero()[:, 0]
        if not len(kept):
            break
        _others_go_on(is_synced, True, ids.device)
        if len(kept) < len(live) and pad is not None:
            state, live = _with_rows(model, state, kept), live[kept]
        arguments = model.prepare_inputs_for_generation(ids[live], next_sequence_length=1, **state)
        logits, state = _step(model, arguments, state)
        if len(live) < len(ids):
            logits = logits.new_zeros(len(ids), logits.shape[1]).index_copy_(0, live, logits)
    while _others_go_on(is_synced, False, ids.device):  # they need this rank's shards
        model(input_ids=torch.zeros_like(ids[:1, :1]), use_cache=False)
    return ids


# CPython keeps frames in blocks of 16 kB, and maps and unmaps one for every call that crosses a
# block's end. Inside a model's layers that can cost a sixth of the time. A frame this large gets a
# block with room for all the calls below it.
_decode.__code__ = _decode.__code__.replace(co_stacksize=1 << 16)


class _LayerWithRoom(DynamicLayer):
    """A layer of the cache that is not copied whole for each new token."""

    _room: tuple[Tensor, ...] = ()  # for keys and for values, which are their beginnings

    def reorder_cache(self, beam_idx: Any) -> None:
        super().reorder_cache(beam_idx)
        self._room = ()

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not (old := self.get_seq_length()):
            return super().update(key_states, value_states, *args, **kwargs)
        end, own = old + key_states.shape[2], cast(tuple[Tensor, Tensor], (self.keys, self.values))
        if not self._room or end > self._room[0].shape[2]:
            pad = torch.nn.functional.pad
            self._room = tuple(pad(each, (0, 0, 0, end - old + _ROOM)) for each in own)
        for room, new in zip(self._room, (key_states, value_states), strict=True):
            room[:, :, old:end] = new
        self.keys, self.values = (room[:, :, :end] for room in self._room)
        return self.keys, self.values


def _with_rows(model: Any, state: Arguments, rows: Tensor) -> Arguments:
    """What the model remembers of these rows. Every kind of cache can do so, for beam search."""
    state = dict(state)
    # Some M-RoPE models keep each row's offset themselves, and ignore the positions given.
    if torch.is_tensor(offsets := vars(model).get("rope_deltas")) and len(offsets) > rows.max():
        model.rope_deltas = offsets[rows.to(offsets.device)]
    for name, value in state.items():
        if value is not None and name in _CACHES:
            value.reorder_cache(rows)
        elif value is not None and name in (*_BY_TOKEN, "position_ids"):
            is_grid = name == "position_ids" and value.ndim == 3  # M-RoPE
            state[name] = value.index_select(int(is_grid), rows)
    return state


def _others_go_on(is_synced: bool, goes_on: bool, device: torch.device) -> bool:
    if not is_synced:
        return False
    dist.all_reduce(count := torch.tensor(float(goes_on), device=device))
    return bool(count)
