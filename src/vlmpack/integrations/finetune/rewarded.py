"""GRPO and RLOO: reward functions by name, and samples as the rows that TRL hands to those."""

import importlib.util
import math
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from inspect import signature
from itertools import islice
from pathlib import Path
from pkgutil import resolve_name
from typing import Any
from unittest.mock import patch

import datasets
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from vlmpack.data.dataset import Dataset
from vlmpack.data.ids import Ids
from vlmpack.data.options import OnError
from vlmpack.data.overlap import refuse_overlap
from vlmpack.data.reading import read_sample
from vlmpack.errors import DataError, SettingsError, VlmpackWarning
from vlmpack.integrations.evaluation.prompts import PromptLoader
from vlmpack.integrations.hf_trainer.processors import processor_of
from vlmpack.integrations.hf_trainer.rl_prompts import ENCODED, EncodedPrompt
from vlmpack.planning.epoch.mixture import draw
from vlmpack.sample import AUDIO, IMAGE, KIND_BITS, NO_ANSWER, Sample

_FROM_TRL = {"prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric"}
_CHATS = {"prompt", "messages", "completion", "chosen", "rejected"}  # which TRL reads itself
_ANSWERS = ("reference", "answer", "solution")
_LOOKED_AT = 2000  # records, for a column that a function asks for
_MOST_UNREADABLE = 32


def reward_function(name: str) -> Callable[..., Any]:
    """From `file.py:name`, `module.name` or a name in `trl.rewards`. Raises SettingsError."""
    file, _, attribute = name.rpartition(":")
    try:
        if file.endswith(".py"):
            found = getattr(_module_of(Path(file).expanduser().resolve()), attribute)
        else:
            sys.path.append(os.getcwd())  # where TRL's script looks too
            found = resolve_name(name if "." in name or file else f"trl.rewards:{name}")
        signature(found)
    except (ImportError, OSError, AttributeError, ValueError, TypeError, SyntaxError) as error:
        raise SettingsError(
            f"Cannot load the reward function {name!r}: {error}. Name it as file.py:function or "
            "module.function, or take one of trl.rewards, such as accuracy_reward."
        ) from error
    return found  # type: ignore[no-any-return]


def _module_of(path: Path) -> Any:
    if (name := f"rewards_in_{path.stem}_{hash(path):x}") not in sys.modules:
        sys.path.append(str(path.parent))  # for the files beside it
        spec: Any = importlib.util.spec_from_file_location(name, path)
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def trainer_for(
    method: str,
    model: Any,
    functions: list[Callable[..., Any]],
    *,
    args: Any,
    train_dataset: Dataset,
    eval_dataset: Dataset | None,
    on_error: OnError = "skip",
    allow_overlap: bool = False,
    **keywords: Any,
) -> Any:
    """`keywords` are those that the other trainers would get. Most have no meaning here."""
    from vlmpack.integrations.hf_trainer.grpo import GRPOTrainer, RLOOTrainer

    keywords.pop("max_bad_fraction", None)  # which `load` has had
    if unused := keywords.keys() - {"peft_config", "max_tokens"}:
        raise SettingsError(f"{method.upper()} has no {', '.join(sorted(unused))}. Leave it out.")
    data = _with_whole_clips(train_dataset)
    ids = data.ids.array
    if data.proportions is not None:  # TRL's epochs are all alike, so its one holds all of ours
        ids = _ids_of_epochs(data, epochs := math.ceil(args.num_train_epochs), args.seed)
        args.num_train_epochs /= epochs
    if len(ids) < (least := args.generation_batch_size // args.num_generations):
        raise DataError(
            f"A batch takes {least:,} prompts, and there are {len(ids):,}. Make it smaller."
        )
    sets = {"train_dataset": RewardRows(data, functions, on_error).of(ids)}
    if eval_dataset is not None:
        eval_dataset = _with_whole_clips(eval_dataset)
        if not allow_overlap:
            refuse_overlap(data, eval_dataset, remedy="To do so on purpose, give --allow-overlap.")
        sets["eval_dataset"] = RewardRows(eval_dataset, functions, on_error).of(
            eval_dataset.ids.array
        )
    kind = GRPOTrainer if method == "grpo" else RLOOTrainer
    with _audio_as_images(model, processor := processor_of(data), data):
        trainer = kind(model, functions, args, processing_class=processor, **sets, **keywords)
    has_more = (data.index.kinds[ids] & ~np.asarray(KIND_BITS[IMAGE], data.index.kinds.dtype)).any()
    if has_more and (args.use_vllm or trainer._steps_aside):
        raise SettingsError(
            "TRL's own generation, with vLLM or for a model that cannot be packed, takes no video "
            "or audio. Leave out --use-vllm, or those samples."
        )
    return trainer


def _audio_as_images(model: Any, processor: Any, data: Dataset) -> ExitStack:
    """TRL's set-up asks any processor for an image token, which it bans, and for a rendering."""
    stack, tokens = ExitStack(), data.family.token_ids
    if tokens.keys() == {AUDIO}:
        stack.enter_context(
            patch.object(model.config, "image_token_id", tokens[AUDIO], create=True)
        )
        if not processor.chat_template:  # Voxtral, whose turns end with its usual stop token
            stack.enter_context(patch.object(processor, "apply_chat_template", return_value=""))
    return stack


def _with_whole_clips(data: Dataset) -> Dataset:
    """A clip that the model cannot take whole would otherwise stop the run when its turn came."""
    ids = data.ids.array
    if not (is_cut := data.index.overrun[ids] > 0).any():
        return data
    found = (
        f"{is_cut.sum():,} of {len(ids):,} samples have a clip that is longer than the model "
        f"takes, such as {data.place(int(ids[is_cut][0]))}."
    )
    if not data.skips_overlong or is_cut.all():
        raise DataError(f"{found} Split those recordings, or give --overlong skip.")
    warnings.warn(f"{found} They are left out.", VlmpackWarning, stacklevel=1)
    return replace(data, ids=Ids(ids[~is_cut]))


def _ids_of_epochs(data: Dataset, epochs: int, seed: int) -> NDArray[np.int64]:
    """The samples of a mixture's first epochs, each of which draws others."""
    assert data.proportions is not None
    ids = data.ids.array
    sources = np.split(ids, np.searchsorted(ids, [start for _, start in data.sources[1:]]))
    tokens = [int(data.index.tokens[own].sum(dtype=np.int64)) for own in sources]
    quotas = data.proportions.quotas(list(map(len, sources)), tokens)
    return np.concatenate(
        [
            own[draw(len(own), quotas[at], seed=seed, source=at, epoch=epoch)]
            for epoch in range(epochs)
            for at, own in enumerate(sources)
        ]
    )


class RewardRows:
    """A row is a sample up to its last answer, with its record's columns.

    That answer's text is `reference`, and also `answer` and `solution` unless those are columns.

    Raises:
        SettingsError: A function would not be given an argument that it needs.
    """

    def __init__(
        self, data: Dataset, functions: Sequence[Callable[..., Any]], on_error: OnError = "skip"
    ) -> None:
        self._data, self._prompts = data, PromptLoader(data, on_error=on_error)
        self._asked = set[str]()
        for function in functions:
            self._asked |= self._checked_columns(function)

    def of(self, ids: NDArray[np.integer[Any]]) -> Any:
        """A `datasets` set, whose rows are read when they are asked for."""
        table = datasets.Dataset.from_dict({"id": ids})
        table.set_transform(self._columns)
        return table

    def _columns(self, wanted: dict[str, list[int]]) -> dict[str, list[Any]]:
        rows = {each: self._row(each) for each in dict.fromkeys(wanted["id"])}
        names = sorted(self._asked.union(*rows.values()))
        return {name: [rows[each].get(name) for each in wanted["id"]] for name in names}

    def _row(self, sample_id: int) -> dict[str, Any]:
        data, encoder, ids = self._data, self._data.family.encoder, self._data.ids.array
        # A group cannot be left out of TRL's batch, so the next sample stands in for a bad one.
        places = (np.searchsorted(ids, sample_id) + np.arange(_MOST_UNREADABLE)) % len(ids)
        for found, (item, answer) in islice(self._prompts.readable(ids[places].tolist()), 1):
            sample = read_sample(data.index, found)
            if sample.is_document:
                raise DataError(f"{data.place(found)} is plain text, with no prompt to answer.")
            last = max(at for at, turn in enumerate(sample.turns) if turn.role == "assistant")
            images = [Image.fromarray(p.pixels) for p in item.media if p.layout.kind == IMAGE]
            tokens = item.encoded.ids.repeat(item.encoded.repeats).tolist()
            return {
                **_columns_of(sample, encoder.thought_and_text(answer)[1]),
                "prompt": list(map(encoder.template.messages.of, sample.turns[:last])),
                "images": images,
                ENCODED: EncodedPrompt(tokens, item.media, images),
            }
        raise DataError(
            f"{data.place(sample_id)} and the samples after it cannot be read. Run `vlmpack check "
            "--decode` on the data."
        )

    def _checked_columns(self, function: Callable[..., Any]) -> set[str]:
        """The columns that a function needs, each of which some record must have."""
        name, every = getattr(function, "__name__", function), signature(function).parameters
        if not any(each.kind is each.VAR_KEYWORD for each in every.values()):
            raise SettingsError(
                f"The reward function {name} is given every column by name, so it must end with "
                f"**kwargs, as in: def {name}(completions, answer, **kwargs)"
            )
        needed = (each for each in every.values() if each.default is each.empty)
        asked = {p.name for p in needed if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
        known, usable = {"images", *_FROM_TRL}, np.flatnonzero(self._data.index.tokens)
        for sample_id in usable[:: len(usable) // _LOOKED_AT + 1].tolist():
            if asked <= known:
                break
            sample = read_sample(self._data.index, sample_id)
            columns = _columns_of(sample, sample.turns[-1].text.replace(NO_ANSWER, ""))
            known |= {column for column, value in columns.items() if value is not None}
        if missing := asked - known:
            raise SettingsError(
                f"The reward function {name} takes {', '.join(sorted(missing))}, which the data "
                f"does not have. It can take {', '.join(sorted(known))}."
            )
        return asked - _FROM_TRL


def _columns_of(sample: Sample, answer: str) -> dict[str, Any]:
    of_verl = sample.record.get("reward_model")
    reference = answer or (of_verl.get("ground_truth") if isinstance(of_verl, dict) else None)
    own = {name: value for name, value in sample.record.items() if name not in _FROM_TRL | _CHATS}
    return dict.fromkeys(_ANSWERS, reference) | own
