"""`vlmpack.GRPOTrainer` and `vlmpack.RLOOTrainer`, and all their use of TRL's private methods.

TRL shuffles a step's rollouts into micro-batches, which scatters each group. Here they wait until
the step's last one, and the model then runs on whole groups. TRL's own loss still sees its own
micro-batches, and is handed their scores, so no loss type needs a rule of its own.

Each pass calls that loss on the micro-batches that it touches, with zeros for absent rollouts, and
a last call with all scores gives the logs. Where scores interact, that call comes first, on scores
from a pass without gradients, and its gradients are carried back through the trees.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import torch
from typing_extensions import override

from vlmpack.errors import SettingsError, UnsupportedModelError
from vlmpack.extras import require

require("trl", extra="trl", needed_by="vlmpack.GRPOTrainer and vlmpack.RLOOTrainer")

import datasets  # noqa: E402
import transformers  # noqa: E402
import trl  # noqa: E402
from accelerate.utils import gather_object  # noqa: E402
from trl.extras.profiling import profiling_context  # noqa: E402

from vlmpack.integrations.hf_trainer.checkpoints import checkpoint_to_resume  # noqa: E402
from vlmpack.integrations.hf_trainer.completions import Completions, Scorer, Scores  # noqa: E402
from vlmpack.integrations.hf_trainer.overrides import can_step_aside  # noqa: E402
from vlmpack.integrations.hf_trainer.passes import Passes, run_passes  # noqa: E402
from vlmpack.integrations.hf_trainer.rl_prompts import (  # noqa: E402
    ENCODED,
    LastBatchKept,
    TokensOnly,
    images_in,
    refuse_unread_media,
)
from vlmpack.integrations.hf_trainer.saved_names import accepting_saved_names  # noqa: E402
from vlmpack.integrations.hf_trainer.thinkers import loading_thinkers  # noqa: E402
from vlmpack.integrations.hf_trainer.trl_support import own_method  # noqa: E402
from vlmpack.models.towers import hold_outputs  # noqa: E402

_VERSIONS = ("1.14", "1.21")
_VERSION = ".".join(trl.__version__.split(".")[:2])
_PASSES_PIXELS = _VERSION == "1.14"  # from method to method, where later versions pass the images
# A subclass's own version of one of these may tie a micro-batch's rollouts together in any way.
_SEE_MICRO_BATCHES = (
    *("training_step", "_prepare_inputs", "compute_loss", "_compute_loss"),
    "_get_per_token_logps_and_entropies",
)

Inputs = dict[str, Any]

if TYPE_CHECKING:
    _Trainer = Any
else:
    _Trainer = object


def _trl_class(name: str) -> Any:
    """An empty class in a version that is not supported, where TRL's may not even import."""
    return getattr(trl, name) if _VERSION in _VERSIONS else type(name, (), {})


def _detached(scores: Scores, *, with_gradients: bool = False) -> Scores:
    return {
        rollout: {name: each.detach().requires_grad_(with_gradients) for name, each in own.items()}
        for rollout, own in scores.items()
    }


class _PassLoss(partial[torch.Tensor]):
    """Goes through Trainer's `training_step` as its inputs. It makes a loss from the model."""


class _WholeSteps(transformers.Trainer):
    """Stands between TRL's trainer and Trainer, so that TRL still counts and times its steps."""

    def training_step(self: Any, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        step = super().training_step
        if not self._regroups:
            return step(model, inputs, num_items_in_batch)
        model.train()
        if callable(getattr(self.optimizer, "train", None)):  # which may change the weights
            self.optimizer.train()
        self._waiting.append(self._prepare_inputs(inputs))
        if not self.accelerator.sync_gradients:
            return torch.zeros((), device=self.args.device)
        waiting = self._waiting.copy()
        self._waiting.clear()
        return self._train_on(waiting, lambda each: run_passes(self, step, model, Passes(each)))


@can_step_aside
class _OnTrees(_Trainer):  # type: ignore[misc]
    """What GRPO and RLOO have in common."""

    log_multimodal: bool
    _divides_loss: bool  # whether it is Trainer that divides the loss by the number of batches
    _steps_aside = True  # until TRL has set itself up
    _regroups = False
    _scores: Any = None  # what TRL's loss gets in place of a forward pass
    _images: Any = None  # each row's, in the batch at hand
    _encoded: Any = None  # that batch's prompts, if its rows bring them

    def __init__(self, *given: Any, max_tokens: int | None = None, **keywords: Any) -> None:
        if not trl.__version__.startswith(tuple(f"{each}." for each in _VERSIONS)):
            raise SettingsError(
                f"vlmpack's GRPOTrainer and RLOOTrainer need TRL {' or '.join(_VERSIONS)}, as they "
                f"replace private methods that change between versions, and this is "
                f"{trl.__version__}. Install one of those, or import the trainer from trl."
            )
        with loading_thinkers(self):
            super().__init__(*given, **keywords)
        refuse_unread_media(self.train_dataset, self.processing_class)
        self._waiting, self._held = list[Inputs](), ExitStack()
        try:
            reads_pixels = (*_SEE_MICRO_BATCHES, "_generate_and_score_completions")
            if name := own_method(self, "_get_image_inputs", *reads_pixels * _PASSES_PIXELS):
                raise UnsupportedModelError(f"Your {name} may count on TRL's own pixels.")
            if _PASSES_PIXELS and self.args.use_liger_kernel:
                raise UnsupportedModelError("With Liger, TRL 1.14 has a forward pass of its own.")
            self._scorer = Scorer(self, max_tokens)
        except UnsupportedModelError as error:
            if max_tokens is not None:
                raise
            self.accelerator.print(f"vlmpack: training on TRL's own batches, unpacked. {error}")
            return
        self._tokens_only = TokensOnly(self.processing_class, self._scorer.family)
        name = own_method(self, *_SEE_MICRO_BATCHES)
        self._steps_aside, self._regroups = False, name is None
        scope = f"micro-batch, as your {name} expects those" if name else "optimizer step"
        self.accelerator.print(f"vlmpack: rollouts share their prompt and images in each {scope}.")

    def train(self, resume_from_checkpoint: Any = None, *more: Any, **keywords: Any) -> Any:
        checkpoint = checkpoint_to_resume(resume_from_checkpoint, self.args.output_dir)
        with accepting_saved_names(self, self.model), self._held:
            self._waiting = []
            return super().train(checkpoint, *more, **keywords)

    @override
    def prediction_step(self, *given: Any, **keywords: Any) -> Any:
        with self._held:
            return super().prediction_step(*given, **keywords)

    @override
    def _get_dataloader(self, dataset: Any, *given: Any, **keywords: Any) -> Any:
        if isinstance(dataset, datasets.Dataset) and not self.args.remove_unused_columns:
            dataset = LastBatchKept(dataset)
        return super()._get_dataloader(dataset, *given, **keywords)

    # Generation

    @override
    def _generate_and_score_completions(self, inputs: list[Inputs]) -> Inputs:
        if not self._waiting:  # else the last batch is still to be trained on
            self._held.close()
            self._held.enter_context(hold_outputs(*self._scorer.models))
            self._held.callback(self._scorer.forget_images)
        encoded = [row[ENCODED] for row in inputs if ENCODED in row]
        with patch.multiple(
            self,
            processing_class=self._tokens_only.begin(self.processing_class, blank=_PASSES_PIXELS),
            _encoded=encoded,
            _images=[each.media for each in encoded] or list(map(images_in, inputs)),
            log_multimodal=self.log_multimodal,
        ):
            batch: Inputs = super()._generate_and_score_completions(inputs)
            batch |= {"images": self._images} if any(self._images) else {}
        batch.pop("pixel_values", None)
        return batch

    @override
    def _calculate_rewards(self, *given: Any, **keywords: Any) -> Any:
        if self._images is not None and self.log_multimodal:
            # TRL gathers them next, on the ranks that have some, and would wait for the others.
            self.log_multimodal = all(gather_object([any(self._images)]))
        with patch.object(self, "processing_class", self._tokens_only.processor):
            return super()._calculate_rewards(*given, **keywords)

    @override
    def _generate(self, prompts: list[Any]) -> Any:
        is_own = _PASSES_PIXELS and own_method(self, "_generate", "_generate_single_turn")
        needs_pixels = is_own or getattr(self, "rollout_func", None)
        processor = self._tokens_only.processor if needs_pixels else self.processing_class
        with patch.object(self, "processing_class", processor):
            found = super()._generate(prompts)
        if getattr(self, "tools", None):  # whose results may add images
            self._images = found[6 if _PASSES_PIXELS else 7] or self._images
        return found

    @override
    def _tokenize_prompts(self, prompts: list[Any]) -> Any:
        if not self._encoded:
            found = super()._tokenize_prompts(prompts)
            self._images = found[1] or ()  # those in the messages too
            return found
        ids = [each.token_ids for each in self._encoded]
        images = [each.images for each in self._encoded]
        no_pixels: list[Inputs] = [{}] if _PASSES_PIXELS else []
        return ids, images if any(images) else None, *no_pixels

    @override
    def _generate_single_turn(
        self, prompt_ids: Any, images: Any, *more: Any, **keywords: Any
    ) -> Any:
        theirs = partial(super()._generate_single_turn, prompt_ids)
        if self.use_vllm or self.use_transformers_continuous_batching:
            return theirs(images, *more, **keywords)
        # TRL goes on gathering the weights and finding the stops. Only the call itself is ours.
        model = self.accelerator.unwrap_model(self.model_wrapped)
        images, stock = self._media(images), model.generate

        def generate(input_ids: torch.Tensor, generation_config: Any, **_: Any) -> torch.Tensor:
            with patch.object(model, "generate", stock):
                new = self._scorer.generate(model, prompt_ids, images, generation_config)
            return torch.cat([input_ids, new], dim=1)

        with patch.object(model, "generate", generate):
            return theirs(None, *more, **keywords)

    def _media(self, images: Any, *, all_rows: bool = False) -> Any:
        """TRL does not always pass the images on, and knows of no other media."""
        is_replaced = self._encoded or (all_rows and images is None)
        return self._tokens_only.loaded(self._images if is_replaced else images)

    # Scoring

    @override
    def _get_per_token_logps_and_entropies(
        self,
        model: Any,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        logits_to_keep: int,
        batch_size: int | None = None,
        compute_entropy: bool = False,
        compute_aux_loss: bool = False,
        images: Any = None,
        sampling_mask: Any = None,
        **_: Any,
    ) -> Any:
        if self._scores is not None:
            return self._scores
        media = self._media(images, all_rows=True)
        rows = self._scorer.completions(
            input_ids, attention_mask, logits_to_keep, media, sampling_mask
        )
        with profiling_context(self, "_get_per_token_logps_and_entropies"):
            passes = self._pack([rows], batch_size, compute_entropy, compute_aux_loss)
            return rows.padded(passes.run_all(model))

    def _pack(self, rows: list[Completions], size: int | None, entropy: bool, routing: bool) -> Any:
        has_bonus = getattr(self, "_entropy_bonus_enabled", False) or not self._regroups
        wanted = {"entropy": entropy, "entropy_gradient": has_bonus, "routing": routing}
        return self._scorer.pack(rows, size, **wanted)

    @override
    def _prepare_inputs(self, generation_batch: Any) -> Any:
        if isinstance(generation_batch, _PassLoss):
            return generation_batch
        return super()._prepare_inputs(generation_batch)

    @override
    def compute_loss(self, model: Any, inputs: Any, *more: Any, **keywords: Any) -> Any:
        if isinstance(inputs, _PassLoss):
            return inputs(model)
        with patch.object(self, "_images", inputs.get("images")):
            return super().compute_loss(model, inputs, *more, **keywords)

    # Training

    def _train_on(self, step: list[Inputs], run: Callable[[list[_PassLoss]], Any]) -> Any:
        """`run` takes passes forward and backward. The step's loss is returned."""
        as_they_are = [_PassLoss(self.compute_loss, inputs=inputs) for inputs in step]
        if len(step) == 1:
            return run(as_they_are)
        batches = list(map(self._completions, step))
        passes = self._pack(batches, None, True, self.aux_loss_enabled)
        known: Scores = {}

        def each_alone(at: int, model: Any) -> Any:
            """Given its micro-batch's masks, a rollout's gradient is free of the others' scores."""
            found, nothing = passes.run(model, at)
            known.update(_detached(found))
            with self._unobserved():
                touched = [pair for pair in pairs if found.keys() & pair[1].rollouts]
                return nothing + self._loss_from(touched, found)

        def by_chain_rule(at: int, model: Any) -> Any:
            found, nothing = passes.run(model, at)
            both = ((new, known[r][name].grad) for r in found for name, new in found[r].items())
            return nothing + sum((new * slope).sum() for new, slope in both if slope is not None)

        pairs = list(zip(step, batches, strict=True))
        if not self.aux_loss_enabled and getattr(self, "top_entropy_quantile", 1) >= 1:
            run([_PassLoss(each_alone, at) for at in range(len(passes))])
            loss = self._loss_from(pairs, known)
        elif 4 * len(passes) <= 3 * len(step):
            # These losses need all scores first, which adds up to a third to each pass's work.
            with torch.no_grad():
                known.update(_detached(passes.run_all(self.model), with_gradients=True))
            (loss := self._loss_from(pairs, known)).backward()
            run([_PassLoss(by_chain_rule, at) for at in range(len(passes))])
        else:
            return run(as_they_are)
        return loss.detach() / (len(step) if self._divides_loss else 1)

    def _completions(self, inputs: Inputs) -> Completions:
        ids, mask = (
            torch.cat([inputs[f"prompt_{name}"], inputs[f"completion_{name}"]], dim=1)
            for name in ("ids", "mask")
        )
        more = self._media(inputs.get("images")), inputs.get("sampling_mask")
        return self._scorer.completions(ids, mask, inputs["completion_ids"].shape[1], *more)

    def _loss_from(self, batches: Sequence[tuple[Inputs, Completions]], scores: Scores) -> Any:
        """The sum of TRL's losses, with their logs. A rollout that has no score gets zeros."""
        total, ends_step = 0, self.accelerator.sync_gradients
        for at, (inputs, rows) in enumerate(batches, 1):
            self.accelerator.sync_gradients = ends_step and at == len(batches)
            with patch.object(self, "_scores", rows.padded(scores)):
                total += self._compute_loss(self.model, inputs)
        return total

    def _unobserved(self) -> Any:
        """A context in which TRL's loss waits for no other rank, and leaves no trace."""
        exchanges = dict.fromkeys(("gather", "gather_for_metrics", "reduce"), lambda own, **_: own)
        ranks = self.accelerator.num_processes
        alone = {"num_processes": ranks, "sync_gradients": False, "device": self.args.device}
        return patch.multiple(
            self,
            create=True,
            accelerator=SimpleNamespace(**alone, **exchanges),
            _metrics=defaultdict(lambda: defaultdict(list)),
            _entropy_window_stats=None,
        )


class GRPOTrainer(_OnTrees, _trl_class("GRPOTrainer"), _WholeSteps):  # type: ignore[misc]
    """TRL's GRPOTrainer, which computes a group's prompt and images once. Only the import changes.

        from vlmpack import GRPOTrainer

    Every argument means what it does in TRL, and the rewards, losses, updates and logs are TRL's.
    A model whose rows cannot be packed is trained by TRL's own code.

    Args:
        *given: TRL's arguments.
        max_tokens: the most tokens in a forward pass. By default, as many as TRL's largest
            micro-batch so far would have held.
        **keywords: TRL's arguments.

    Raises:
        SettingsError: The installed TRL is neither 1.14 nor 1.21.
        DataError: The data has videos or audio, which TRL would not give to the model.
        UnsupportedModelError: `max_tokens` is given, and would go unused.
    """

    _divides_loss = False


class RLOOTrainer(_OnTrees, _trl_class("RLOOTrainer"), _WholeSteps):  # type: ignore[misc]
    """TRL's RLOOTrainer, which computes a group's prompt and images once. Only the import changes.

        from vlmpack import RLOOTrainer

    Its arguments and errors are those of `vlmpack.GRPOTrainer`, with TRL's `RLOOConfig`.
    """

    _divides_loss = True
