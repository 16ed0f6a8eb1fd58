"""`vlmpack.token_logprobs`: each rollout's own log-probabilities, from a batch of trees."""

from collections.abc import Sequence
from typing import Any, Literal, overload

import numpy as np
import torch
from torch import Tensor

from vlmpack.batch import Batch
from vlmpack.errors import SettingsError
from vlmpack.models.output_layer import scored_logprobs


class ByRollout(list[Tensor]):
    """A tensor for each rollout.

    `zero` is a 0 that depends on the model. A loss that starts from it has a backward pass even in
    a filler batch, which DDP and FSDP wait for.
    """

    zero: Tensor = torch.zeros((), device="cpu")


@overload
def token_logprobs(
    outputs: Any,
    batch: Batch,
    *,
    temperature: float = ...,
    entropy: Literal[False] = ...,
    candidates: Sequence[Tensor] | None = ...,
) -> ByRollout: ...
@overload
def token_logprobs(
    outputs: Any,
    batch: Batch,
    *,
    temperature: float = ...,
    entropy: Literal[True],
    entropy_gradient: bool = ...,
    candidates: Sequence[Tensor] | None = ...,
) -> tuple[ByRollout, ByRollout]: ...
def token_logprobs(
    outputs: Any,
    batch: Batch,
    *,
    temperature: float = 1.0,
    entropy: bool = False,
    entropy_gradient: bool = True,
    candidates: Sequence[Tensor] | None = None,
) -> ByRollout | tuple[ByRollout, ByRollout]:
    """The log-probability of each scored token of each rollout in a batch.

        logprobs = vlmpack.token_logprobs(model(**batch), batch)
        ids = [at for row in batch.sample_ids for at in row]
        loss = sum((-advantages[at] * own.sum() for at, own in zip(ids, logprobs)), logprobs.zero)

    For a batch from `pack_rollouts`, the output layer runs here, on a few hundred tokens at a time,
    and `outputs.logits` holds no logits. A shared token is computed once, and gets the gradient of
    every rollout that it is in.

    Args:
        outputs: What the model returned for the batch.
        batch: From `pack_rollouts`, or from a loader.
        temperature: What the logits are divided by.
        entropy: Also give the entropy of the distribution that each token was drawn from.
        entropy_gradient: False saves time and memory where the entropies are only logged.
        candidates: For each rollout of the batch, a tensor of (scored tokens, k) with the ids that
            each token was drawn among, padded with -1, as top-k or top-p sampling leaves them. Its
            probability is then its share of theirs. Entropies stay those of all tokens.

    Returns:
        A list with a float32 tensor for each of `batch.sample_ids`, row after row. With `entropy`,
        two such lists. A list's `zero` is a 0 with a gradient, so that a filler batch has a loss.

    Raises:
        SettingsError: The temperature is not above 0, or the outputs are not of this batch.
        UnsupportedModelError: The model changes its logits by more than a factor and a soft cap.
    """
    if not 0 < temperature < np.inf:
        raise SettingsError(f"temperature must be above 0, not {temperature!r}.")
    among = None
    if candidates:
        width = max(each.shape[1] for each in candidates)
        pad = torch.nn.functional.pad
        among = torch.cat([pad(each, (0, width - each.shape[1]), value=-1) for each in candidates])
    values = scored_logprobs(
        outputs,
        batch,
        temperature=temperature,
        entropy=entropy,
        entropy_gradient=entropy_gradient,
        among=among,
    )
    assert batch.packed_rows is not None
    owners = batch.packed_rows.scored.samples
    counts = np.bincount(owners, minlength=sum(map(len, batch.sample_ids))).tolist()
    if (np.diff(owners) < 0).any():  # a loader's sample may have branches among another's
        values = values[:, torch.from_numpy(np.argsort(owners, kind="stable"))]
    found = [ByRollout(each.split(counts) if counts else ()) for each in values]
    for each in found:
        each.zero = values[0, :0].sum()
    return (found[0], found[1]) if entropy else found[0]
