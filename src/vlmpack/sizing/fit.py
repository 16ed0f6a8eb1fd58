"""`vlmpack.fit`: the largest budgets that a device holds, found by real steps."""

import math
import time
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import psutil
import torch

from vlmpack.batch import Batch
from vlmpack.data.dataset import Dataset
from vlmpack.data.schedule import dummies_of
from vlmpack.errors import SettingsError, VlmpackWarning
from vlmpack.loading.indexed.loader import Loader
from vlmpack.models.attention.packed import use_packed_attention
from vlmpack.models.calling import fields_of, is_out_of_memory
from vlmpack.models.modes import in_mode
from vlmpack.planning.settings import BY_LENGTH, UNPACKED
from vlmpack.sizing.memory import capped, peak_bytes
from vlmpack.sizing.ways import QuickPreview

_MULTIPLE = 64
_PRECISION = 1.06  # the search ends when the budgets that fit and fail are this close
_TIMED_BATCHES = 4


@dataclass(frozen=True, kw_only=True)
class Fit:
    """What `fit` found. Print it for a summary.

    Attributes:
        budgets: The largest that fit, as arguments for `Loader`.
        peak_gb: The memory that a step took with them.
        memory_gb: The memory that it was allowed.
        samples_per_second: One rank's speed.
        epoch_seconds: An epoch's time on all ranks, without the exchange of gradients.
        grad_accum: The passes in a step.
        samples_per_step: The samples in a step, on average.
    """

    budgets: dict[str, int]
    peak_gb: float
    memory_gb: float
    is_limited_by_memory: bool
    left_out: int
    samples_per_second: float
    epoch_seconds: float
    grad_accum: int
    samples_per_step: float
    label_tokens_per_step: float

    def __str__(self) -> str:
        budgets = ", ".join(f"{name}={value}" for name, value in self.budgets.items())
        lines = [
            f"{budgets} fit: the heaviest rows took {self.peak_gb:.3g} of {self.memory_gb:.3g} GB."
            + " Longer rows were not tried." * (not self.is_limited_by_memory),
            f"A rank trains {self.samples_per_second:.3g} samples a second, and an epoch takes "
            f"{_duration(self.epoch_seconds)}, without the exchange of gradients.",
            f"With grad_accum={self.grad_accum}, a step has {self.samples_per_step:,.1f} samples "
            f"and {self.label_tokens_per_step:,.0f} label tokens.",
        ]
        if self.left_out:
            lines.append(f"{self.left_out:,} samples are too large for that, and are left out.")
        return "\n".join(lines)


def _duration(seconds: float) -> str:
    unit, length = next(each for each in (("h", 3600), ("min", 60), ("s", 0)) if seconds >= each[1])
    return f"{seconds / (length or 1):.1f} {unit}"


def fit(
    model: torch.nn.Module,
    data: Dataset,
    *,
    memory_gb: float | None = None,
    margin: float = 0.1,
    most_tokens: int = 32768,
    autocast: torch.dtype | None = None,
    world_size: int = 1,
    samples_per_step: int | None = None,
    on_trial: Callable[[str], object] | None = None,
    **options: Any,
) -> Fit:
    """Find the largest budgets that a device holds, and how fast it then trains.

    It runs AdamW steps that change no weight, on the heaviest rows of ever larger budgets. It
    assumes a whole model on each device, and counts neither DDP's buffers nor what FSDP and ZeRO
    save. On a GPU it reads the allocator's peak. On a CPU it counts live tensors, and the process
    takes more than that.

        loader = vlmpack.Loader(train, model=model, **vlmpack.fit(model, train).budgets)

    Args:
        model: As it will be trained: on its device, with any LoRA and checkpointing. It gets
            `use_packed_attention`.
        data: What `vlmpack.load` returns.
        memory_gb: Use at most this, and not all the free memory.
        margin: The share of the memory to leave free.
        most_tokens: The longest row to try.
        autocast: The type for mixed precision, if training uses it.
        world_size: The ranks that will share an epoch.
        samples_per_step: The samples in an optimizer step, if that is fixed.
        on_trial: Gets a line of text for each trial.
        **options: The `Loader`'s, such as `share_prefix`.

    Returns:
        The budgets and the speed.

    Raises:
        SettingsError: Not even the smallest budgets fit, or an argument cannot work.
    """
    if not 0 <= margin < 1 or (memory_gb is not None and not memory_gb > 0):
        raise SettingsError("fit needs a margin from 0 to below 1, and a memory_gb above 0.")
    options = {"logits": "labels", "rank": 0, "world_size": world_size, **options}
    trials = _Trials(model, data, options, autocast)
    memory = min(memory_gb * 1e9 if memory_gb else math.inf, trials.device_bytes())
    limit = memory * (1 - margin)
    try:
        with (
            warnings.catch_warnings(),
            torch.random.fork_rng(trials.gpus),
            in_mode(model, training=True),
        ):
            warnings.filterwarnings("ignore", "Left out", VlmpackWarning)
            with capped(trials.device, limit):
                trials.allocate()
                budgets, peak, is_limited = _search(trials, limit, most_tokens, on_trial)
            loader = trials.loader(budgets, samples_per_step=samples_per_step)
            speed = trials.samples_per_second(loader)
    finally:
        model.zero_grad()
    samples, labels = loader.schedule.per_step(plan := loader.schedule.plan(0))
    return Fit(
        budgets=budgets,
        peak_gb=peak / 1e9,
        memory_gb=memory / 1e9,
        is_limited_by_memory=is_limited,
        left_out=len(loader.schedule.left_out),
        samples_per_second=speed,
        epoch_seconds=len(loader.schedule.epoch_ids(0)) / speed / world_size,
        grad_accum=round(plan.batches / plan.steps),
        samples_per_step=samples,
        label_tokens_per_step=labels,
    )


def _search(
    trials: "_Trials", limit: float, most_tokens: int, tell: Callable[[str], object] | None
) -> tuple[dict[str, int], int, bool]:
    """Double from the longest sample's length, and then bisect."""
    tokens = trials.data.index.tokens[trials.data.ids.array]
    spare = dummies_of(trials.data).room
    least, length = (_rounded_up(int(each) + spare) for each in (tokens.min(), tokens.max()))
    most = min(most_tokens, _rounded_up(int(tokens.sum(dtype=np.int64)) + spare))
    low, high, best, length = 0, 0, None, min(length, most)
    while True:
        budgets = trials.budgets(length)
        peak = trials.peak(budgets, limit)
        if tell:
            tell(f"max_tokens={length}: " + (f"{peak / 1e9:.3g} GB" if peak else "does not fit"))
        if peak:
            low, best = length, (budgets, peak)
        else:
            high = length
        length = max(_rounded_up((low + high) // 2), least) if high else min(2 * low, most)
        if length <= low or (high and (length >= high or high <= low * _PRECISION)):
            break
    if best is None:
        raise SettingsError(
            f"Not even rows of {high} tokens fit in {limit / 1e9:.3g} GB. Try LoRA, gradient "
            "checkpointing, a smaller dtype or smaller images."
        )
    return *best, bool(high)


def _rounded_up(tokens: int) -> int:
    return -(-tokens // _MULTIPLE) * _MULTIPLE


class _Trials:
    def __init__(
        self, model: Any, data: Dataset, options: dict[str, Any], autocast: torch.dtype | None
    ) -> None:
        self.model, self.data, self._options, self._autocast = model, data, options, autocast
        if options.get("strategy", "optimal") not in (*UNPACKED, BY_LENGTH):
            use_packed_attention(model)
        self._trained = [each for each in model.parameters() if each.requires_grad]
        if not self._trained:
            raise SettingsError("The model has no weight to train, so no step can be tried.")
        self.device = self._trained[0].device
        self.gpus = [self.device] * (self.device.type == "cuda")
        # The usual eps is 0 in float16, and then a step with no gradient would give NaN weights.
        self._optimizer = torch.optim.AdamW(self._trained, lr=0.0, eps=1e-3, weight_decay=0.0)

    def allocate(self) -> None:
        """The gradients and the optimizer's state, as after a first step."""
        try:
            for weight in self._trained:
                weight.grad = torch.zeros_like(weight)
            self._optimizer.step()
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            raise SettingsError(
                "The gradients and AdamW's state do not fit beside the weights. Try LoRA."
            ) from error

    def device_bytes(self) -> float:
        if self.gpus:
            free, _ = torch.cuda.mem_get_info(self.device)
            return float(free + torch.cuda.memory_reserved(self.device))
        return float(psutil.virtual_memory().available)

    def loader(self, budgets: dict[str, int], **more: Any) -> Loader:
        options: dict[str, Any] = {"overlong": "skip"} | self._options | budgets | more
        return Loader(self.data, check_ranks=False, **options)

    def budgets(self, max_tokens: int) -> dict[str, int]:
        """With the most images that this plan puts in a row, so that no later epoch has more."""
        sizes = self._row_sizes(self.loader({"max_tokens": max_tokens}))
        images = int(sizes["images"].max())
        return {"max_tokens": max_tokens} | ({"max_images": images} if images else {})

    def _row_sizes(self, loader: Loader) -> dict[str, Any]:
        """Each row's sizes, as [batch, rank, row]."""
        planned = QuickPreview(loader.schedule, loader.schedule.plan(0))
        plan, sizes = planned.plan, planned.plan.sizes
        attended = sizes.attended
        columns: dict[str, Any] = {
            "tokens": sizes.tokens,
            "images": sizes.images,
            "seen": sizes.image_tokens,
        }
        found = {name: plan.rows.totals(column) for name, column in columns.items()}
        found["labels"] = planned.sample_rows.totals(self.data.index.label_tokens[planned.ids])
        squares = attended[plan.rows.members].astype(np.float64) ** 2
        found["attention"] = np.bincount(plan.rows.owners(), squares, len(plan.rows))
        shape = (len(plan.table), loader.world_size, -1, loader.settings.batch_size)
        return {
            name: each[plan.table].reshape(shape).swapaxes(1, 2).reshape(-1, *shape[1::2])
            for name, each in found.items()
        }

    def peak(self, budgets: dict[str, int], limit: float) -> int | None:
        loader = self.loader(budgets)
        sizes = {name: each.sum(axis=2) for name, each in self._row_sizes(loader).items()}
        # The heaviest by each measure, and by all together.
        shares = [each / max(each.max(), 1) for each in sizes.values()]
        picks = {int(np.argmax(each + sum(shares) / 100)) for each in (*shares, sum(shares))}
        peaks = []
        for number, rank in sorted(divmod(pick, loader.world_size) for pick in picks):
            batch = loader.batch_at(number, rank)
            peak = peak_bytes(partial(self._step, batch), self.device, self._held(batch), limit)
            if peak is None:
                return None
            peaks.append(peak)
        return max(peaks)

    def _held(self, batch: Batch) -> Iterable[torch.Tensor]:
        states = (value for state in self._optimizer.state.values() for value in state.values())
        gradients = (weight.grad for weight in self._trained)
        every = (*self.model.parameters(), *self.model.buffers(), *gradients, *states)
        return filter(torch.is_tensor, (*every, *batch.values()))

    def _step(self, batch: Batch) -> None:
        # Plain labels allow the model's own loss on weighted batches. It takes the same memory.
        plain = {
            name: each.as_subclass(torch.Tensor) for name, each in batch.items() if "labels" in name
        }
        batch = replace(batch, arguments={**batch, **plain}).to(self.device)
        with torch.autocast(self.device.type, self._autocast, enabled=self._autocast is not None):
            loss = fields_of(self.model(**batch))["loss"]
        loss.backward()
        # Zeroed first: even at lr=0, a gradient that is not finite would make its weight NaN.
        self._optimizer.zero_grad(set_to_none=False)
        self._optimizer.step()

    def samples_per_second(self, loader: Loader) -> float:
        """Over a few batches as the loader gives them, after one that starts its workers."""
        seconds, samples = [], []
        before = time.perf_counter()
        for batch in islice(loader, _TIMED_BATCHES + 1):
            self._step(batch)
            if self.gpus:
                torch.cuda.synchronize(self.device)
            now = time.perf_counter()
            seconds.append(now - before)
            before = now
            samples.append(sum(map(len, batch.sample_ids)))
        loader.close()
        # By rows, since some hold many small samples and others one large one.
        in_batch = len(loader.schedule.epoch_ids(0)) / len(loader) / loader.world_size
        timed = [each for each, count in zip(seconds, samples, strict=True) if count] or seconds
        return in_batch / float(np.mean(timed[1:] or timed))
