"""Check a batch's labels against its tokens, the conversations' texts and the model's loss."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise

import torch

from vlmpack.models import Family
from vlmpack.models.encoding.joined_answers import pieces_of
from vlmpack.models.row_tensors import IGNORE_INDEX
from vlmpack.verification.reference import BatchSample, ModelInputs
from vlmpack.verification.result import FailedCheck
from vlmpack.verification.runner import Output

_LABELS_REMEDY = (
    "Leave labels as the loader gives them: the model shifts them itself, and masking by token id "
    "hides stop tokens. If they are untouched, look at the sample with `vlmpack show`."
)
_SHORTEST_PROMPT = 8  # characters; a shorter prompt may match the template by chance


def targets_of(batch: ModelInputs, family: Family) -> torch.Tensor | None:
    """The labels, aligned with the tokens that they should equal."""
    labels: torch.Tensor | None = batch.get("labels")
    return labels.roll(1, dims=-1) if labels is not None and family.shift_labels else labels


def label_faults(
    samples: Sequence[BatchSample], batch: ModelInputs, family: Family
) -> Iterator[FailedCheck]:
    for evidence in _label_errors(samples, batch, family):
        yield FailedCheck(fault="labels", evidence=evidence, remedy=_LABELS_REMEDY)


def loss_faults(output: Output, batch: ModelInputs, precision: float) -> Iterator[FailedCheck]:
    """Whether the model's loss is the cross-entropy of each next token that has a label."""
    if output.loss is None or not output.targets:
        return
    expected = output.summed_loss / float(batch.get("num_items_in_batch") or output.targets)
    if not math.isclose(output.loss, expected, rel_tol=max(1e-3, 2 * precision), abs_tol=1e-5):
        yield FailedCheck(
            fault="labels",
            evidence=f"The model's loss is {output.loss:.4f}, but the cross-entropy of its logits "
            f"against the labels is {expected:.4f}.",
            remedy="Shift labels exactly once: transformers' models do it themselves, and "
            "FixedImageProcessor(shift_labels=True) is for models that don't. If the model's loss "
            "has further terms, switch them off while verifying.",
        )


def _label_errors(
    samples: Sequence[BatchSample], batch: ModelInputs, family: Family
) -> Iterator[str]:
    ids, targets = batch["input_ids"], targets_of(batch, family)
    if targets is None or targets.shape != ids.shape:
        yield "The batch has no labels in the shape of its input_ids."
        return
    trained = targets != IGNORE_INDEX
    if wrong := int((targets != ids)[trained].sum()):
        shifted = torch.equal(targets[trained], ids.roll(-1, dims=-1)[trained])
        how = ": they are shifted by one" if shifted else ""
        yield f"{wrong} of {int(trained.sum())} labels are not the token at their place{how}."
    outside = int(trained.sum()) - sum(int(sample.part_of(trained).sum()) for sample in samples)
    for sample in samples:
        own, own_ids = sample.part_of(trained).tolist(), sample.part_of(ids).tolist()
        if own[0]:
            yield f"Sample {sample.id}'s first token has a label, as if what precedes led to it."
        for error in _text_errors(sample, own_ids, own, family):
            yield f"In sample {sample.id}, {error}."
        unpacked = targets_of(sample.unpacked, family)
        if unpacked is not None and own != (expected := (unpacked[0] != IGNORE_INDEX).tolist()):
            yield (
                f"Sample {sample.id} has other labels in the batch ({sum(own)}) than it has by "
                f"itself ({sum(expected)})."
            )
    if outside:
        yield f"{outside} tokens of padding have labels."


def _text_errors(
    sample: BatchSample, ids: list[int], trained: list[bool], family: Family
) -> Iterator[str]:
    """Check labels by decoding them, independently of the code that placed them."""
    tokenizer, train_on = family.tokenizer, family.options.train_on
    pairs = list(zip(ids, trained, strict=True))
    for kind, token_id in family.token_ids.items():
        if (token_id, True) in pairs:
            yield f"{kind} tokens have labels"
    chat = sample.conversation
    if chat is None or train_on == "all" or chat.is_document or sample.is_rejected:
        return
    runs = [(on, [token for token, _ in run]) for on, run in groupby(pairs, lambda pair: pair[1])]
    added = tokenizer.added_tokens_decoder
    for (on, run), (_, following) in pairwise(runs):
        if on and following[0] == tokenizer.eos_token_id and run[-1] not in added:
            yield f"the stop token {tokenizer.eos_token!r} after an answer has no label"

    whole = _without_spaces(tokenizer.decode(ids))
    rest = _without_spaces(tokenizer.decode([token for token, on in pairs if on]))
    turns = chat.turns
    answers = [turn for turn in turns if turn.role == "assistant"]
    wanted = [turn for turn in answers[-1 if train_on == "last" else 0 :] if turn.trainable]
    pieces = [piece for turn in wanted for piece in pieces_of(turn) if piece.trainable]
    # The generation prompt may have opened the thought.
    texts = [_without_spaces(turn.text).removeprefix("<think>") for turn in pieces]
    if not all(text in whole for text in texts):
        return  # the template or the tokenizer rewrites an answer
    between = []
    for turn, text in zip(pieces, texts, strict=True):
        if text not in rest:
            yield f"the answer {turn.text[:60]!r} is not all trained on"
            return
        before, _, rest = rest.partition(text) if text else ("", "", rest)
        between.append(before)
    if not all(turn.is_simple for turn in wanted):
        return  # reasoning and calls often quote the question
    for turn in turns:
        text = _without_spaces(turn.text)
        if len(text) >= _SHORTEST_PROMPT and any(text in other for other in (*between, rest)):
            yield f"the {turn.role} turn {turn.text[:60]!r} is trained on"


def _without_spaces(text: str) -> str:
    return "".join(text.split())
