"""Score TRL's padded batches of completions as trees, in passes no larger than TRL's own."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from accelerate.utils import gather_object
from PIL import Image
from torch import Tensor

from vlmpack.batch import Batch
from vlmpack.errors import UnsupportedModelError
from vlmpack.integrations.parallel import shards_model
from vlmpack.loading.preparing import prepare_model
from vlmpack.models import Picture
from vlmpack.packed_rows import on_device
from vlmpack.rollouts.generation import generate_shared
from vlmpack.rollouts.logprobs import token_logprobs
from vlmpack.rollouts.packing import pack_rollouts
from vlmpack.rollouts.reading import kept_family
from vlmpack.rollouts.rollout import Media, Rollout
from vlmpack.sample import IMAGE

# A rollout's log-probabilities and, if asked for, its entropies and its use of the experts.
Score = dict[str, Tensor]
Scores = dict[Rollout, Score]


class Completions(NamedTuple):
    """One of TRL's batches. `scored` is its mask over the completions' columns."""

    rollouts: list[Rollout]
    scored: Tensor
    image_tokens: list[int]
    width: int
    candidates: dict[Rollout, Tensor]

    def largest(self, size: int | None) -> tuple[int, int]:
        """The most tokens, with padding, and the most image tokens in `size` rows."""
        count = len(self.rollouts)
        size = min(size or count, count)
        starts = range(0, count, size)
        return size * self.width, max(sum(self.image_tokens[at : at + size]) for at in starts)

    def padded(self, scores: Scores) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The log-probabilities, entropies and balancing loss. Rollouts with no score get zeros."""
        own, device = [scores.get(rollout) for rollout in self.rollouts], self.scored.device
        some = next(filter(None, own))

        def by_token(name: str) -> Tensor:
            values = [
                score[name].to(device) if score else torch.zeros(each.scored.sum(), device=device)
                for each, score in zip(self.rollouts, own, strict=True)
            ]
            blank = torch.zeros(self.scored.shape, device=device)
            return blank.masked_scatter(self.scored, torch.cat(values))

        balancing = None
        if "routing" in some:  # transformers' loss, from its two means over the batch's tokens
            tokens = sum(len(rollout.token_ids) for rollout in self.rollouts)
            chosen, chances = torch.stack([s["routing"] for s in own if s]).sum(0) / tokens
            balancing = (len(chosen) * (chosen * chances).sum()).to(device)
        return by_token("logprobs"), by_token("entropy") if "entropy" in some else None, balancing


class Scorer:
    """Prepares a trainer's models. Raises UnsupportedModelError if they cannot follow trees."""

    def __init__(self, trainer: Any, max_tokens: int | None) -> None:
        self._trainer, self._max_tokens = trainer, max_tokens
        self.family = kept_family(trainer.processing_class)
        if self.family.has_two_way_prompt:
            raise UnsupportedModelError("TRL does not tell the model where a two-way prompt ends.")
        self.models = [each for each in (trainer.model, trainer.ref_model) if each is not None]
        for model in self.models:
            if why := prepare_model(model, self.family, {}).why_unpacked:
                raise UnsupportedModelError(why)
            # A kernel that cannot follow trees gives way now.
            if "share_prefix" not in prepare_model(model, self.family, {}, has_trees=True).chosen:
                raise UnsupportedModelError("The model cannot share a prompt.")
        if trainer.ref_model is not None and not trainer.args.sync_ref_model:
            trainer.ref_model.requires_grad_(False)  # so that it can use a frozen tower's outputs
        self._media: dict[Hashable, Media] = {}
        self._most = np.zeros(2, np.int64)  # tokens and image tokens in any of TRL's micro-batches

    def forget_images(self) -> None:
        """Until now, each image's processed pixels were kept for the next pass."""
        self._media.clear()

    def generate(self, model: Any, prompts: Any, images: Any, config: Any) -> Tensor:
        """The new tokens of each prompt."""
        rows = zip(prompts, images or [()] * len(prompts), strict=True)
        rollouts = [self._rollout(ids, None, own) for ids, own in rows]
        whole = generate_shared(
            model, rollouts, self.family, pixels="exact", generation_config=config
        )
        return whole[:, max(map(len, prompts)) :]  # type: ignore[no-any-return]

    def completions(
        self, ids: Tensor, mask: Tensor, columns: int, images: Any, candidates: Tensor | None
    ) -> Completions:
        """The last `columns` of `ids` are the completions'."""
        tokens, is_real = ids.cpu().numpy(), mask.bool().cpu().numpy()
        is_media = np.isin(tokens, list(self.family.token_ids.values())) & is_real
        scored, rollouts = is_real.copy(), []
        scored[:, :-columns] = False
        for at, own in enumerate(images or [()] * len(ids)):
            real = is_real[at]
            if own and not scored[at].any():  # a masked completion takes its tools' images with it
                own = self._images_within(own, is_media[at].sum())
            rollouts.append(self._rollout(tokens[at, real], scored[at, real], own))
        on_columns = on_device(scored[:, -columns:], ids.device)
        among = {}
        if candidates is not None:
            among = {r: c[s] for r, c, s in zip(rollouts, candidates, on_columns, strict=True)}
        return Completions(rollouts, on_columns, is_media.sum(1).tolist(), ids.shape[1], among)

    def pack(
        self, batches: Sequence[Completions], size: int | None, **wanted: bool
    ) -> "TreePasses":
        """Every rank must call it. TRL would run each batch whole, or `size` rows at a time."""
        trainer, rollouts = self._trainer, [r for batch in batches for r in batch.rollouts]
        tokens, image_tokens = self._budgets(batches, size).tolist()
        in_step = trainer.args.world_size > 1 and (torch.is_grad_enabled() or shards_model(trainer))
        # With no image on any rank, a dummy would give the tower gradients that TRL does not.
        has_dummies = in_step and any(gather_object([any(each.media for each in rollouts)]))
        least = max(len(rollout.token_ids) for rollout in rollouts)
        least += self.family.dummies(self.family.token_ids).room * has_dummies
        packed = pack_rollouts(
            rollouts,
            self.family,
            model=trainer.model,
            max_tokens=max(self._max_tokens or tokens, least),
            max_image_tokens=None if self._max_tokens else image_tokens or None,
            equal_passes=in_step,
            dummy_image=has_dummies,
            pixels="exact",
        )
        candidates = {r: own for batch in batches for r, own in batch.candidates.items()}
        return TreePasses(trainer, rollouts, packed, candidates, **wanted)

    def _budgets(self, batches: Sequence[Completions], size: int | None) -> Any:
        """The tokens and the image tokens that TRL would have needed room for."""
        args = self._trainer.args
        most = np.max([batch.largest(size) for batch in batches], axis=0)
        is_training = torch.is_grad_enabled()
        rows = args.per_device_train_batch_size
        room = np.maximum(self._most, np.max([batch.largest(rows) for batch in batches], axis=0))
        if is_training:
            self._most = room.copy()
        if rows == 1:  # nothing could be shared, but for the room that a longer completion needs
            prompt = max(batch.width - batch.scored.shape[1] for batch in batches)
            longest = prompt + (args.max_completion_length or 0)
            room[0] = max(room[0], min(longest, most[0] + prompt))
        # Without gradients a token takes far less than half the memory, but a tower's peak stays.
        return room if is_training else np.maximum(most, room * [2, 1])

    def _rollout(self, ids: Any, scored: Any, parts: Any) -> Rollout:
        media: dict[str, Any] = {}
        for part in parts or ():
            kind = part.layout.kind if isinstance(part, Picture) else IMAGE
            key: Hashable = id(part)
            if isinstance(part, Image.Image) and part.palette is None:  # TRL makes many copies
                key = part.size, part.mode, xxhash.xxh3_128_digest(part.tobytes())
            own = self._media.setdefault(key, Media(kind, part))
            media.setdefault(f"{kind}s", []).append(own)
        return Rollout(ids, scored, **media)

    def _images_within(self, images: Sequence[Any], tokens: int) -> Sequence[Any]:
        if not all(isinstance(image, Image.Image) for image in images):
            return images
        for count in range(len(images), 0, -1):
            layouts = (self.family.cached_layout(IMAGE, i.size, count == 1) for i in images[:count])
            if sum(sum(layout.runs) for layout in layouts) <= tokens:
                return images[:count]
        return ()


@dataclass
class TreePasses:
    """The forward passes that score some rollouts."""

    trainer: Any
    rollouts: Sequence[Rollout]
    batches: Sequence[Batch]
    candidates: dict[Rollout, Tensor]
    entropy: bool = False
    entropy_gradient: bool = False
    routing: bool = False

    def __len__(self) -> int:
        return len(self.batches)

    def run(self, model: Any, at: int) -> tuple[Scores, Tensor]:
        """One pass's scores, and a zero through which even a filler has a backward pass."""
        batch = self.batches[at]
        own = [self.rollouts[number] for row in batch.sample_ids for number in row]
        how: dict[str, Any] = {"temperature": self.trainer.temperature, "entropy": self.entropy}
        how["entropy_gradient"] = self.entropy_gradient
        how["candidates"] = [self.candidates[each] for each in own] if self.candidates else None
        with self.trainer.accelerator.autocast():
            outputs = model(**batch, **{"output_router_logits": True} if self.routing else {})
            found: Any = token_logprobs(outputs, batch, **how)
        values = dict(
            zip(("logprobs", "entropy"), found if self.entropy else [found], strict=False)
        )
        zero = values["logprobs"].zero
        if self.routing:
            values["routing"] = self._routing(outputs.router_logits, batch)
        return {r: {name: values[name][n] for name in values} for n, r in enumerate(own)}, zero

    def run_all(self, model: Any) -> Scores:
        return {r: s for at in range(len(self)) for r, s in self.run(model, at)[0].items()}

    def _routing(self, layers: Sequence[Tensor], batch: Batch) -> list[Tensor]:
        """How often each rollout's tokens chose each expert, and their chances, in a mean layer."""
        assert batch.packed_rows is not None
        sequences, device = batch.packed_rows.sequences, self.trainer.args.device
        if not layers:  # some models of a type with experts have none
            return [torch.zeros(2, 1, device=device) for _ in sequences]
        count = self.trainer.model.config.get_text_config().num_experts_per_tok
        use = torch.zeros(())
        for logits in layers:
            chances = logits.to(device).softmax(-1).float()
            chosen = torch.zeros_like(chances).scatter_(1, chances.topk(count).indices, 1)
            use = use + torch.stack([chosen, chances], dim=1) / len(layers)
        # A prepared model lists its router's logits sequence by sequence, and not as in the row.
        ends = np.cumsum([0, *(len(places) for _, places in sequences)]).tolist()
        return [use[start:end].sum(0) for start, end in pairwise(ends)]
