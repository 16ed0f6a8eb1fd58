"""The losses that `DPOConfig.loss_type` names, for each pair."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus


class Rewards(NamedTuple):
    """A reward is `beta` times a side's log-probability over the reference model's."""

    chosen: Tensor
    rejected: Tensor
    chosen_tokens: Tensor
    rejected_tokens: Tensor
    chosen_loss: Tensor
    mean_chosen_tokens: float  # in the whole step
    beta: float
    smoothing: float
    tau: float

    @property
    def margin(self) -> Tensor:
        return self.chosen - self.rejected

    @property
    def margin_per_token(self) -> Tensor:
        return self.chosen / self.chosen_tokens - self.rejected / self.rejected_tokens


def _robust(r: Rewards) -> Tensor:
    kept, flipped = softplus(-r.margin), softplus(r.margin)
    return (kept - r.smoothing * (kept + flipped)) / (1 - 2 * r.smoothing)


def _exo(r: Rewards) -> Tensor:
    """The divergence of the model's preference from the smoothed label."""
    logs = torch.stack([-softplus(-r.margin), -softplus(r.margin)])
    label = r.margin.new_tensor([[1 - r.smoothing], [r.smoothing]])
    return (logs.exp() * (logs - label.log())).sum(0)


def _discopop(r: Rewards) -> Tensor:
    return torch.lerp(softplus(-r.margin), (-r.margin).exp(), torch.sigmoid(r.margin / r.tau))


LOSSES: dict[str, Callable[[Rewards], Tensor]] = {
    "sigmoid": lambda r: softplus(-r.margin),
    "sigmoid_norm": lambda r: softplus(-r.margin_per_token),
    "hinge": lambda r: (1 - r.margin).clamp(min=0),
    "ipo": lambda r: ((r.margin_per_token - 0.5) / r.beta).square(),
    "robust": _robust,
    "exo_pair": _exo,
    "discopop": _discopop,
    "bco_pair": lambda r: softplus(-r.chosen) + softplus(r.rejected),
    "nca_pair": lambda r: softplus(-r.chosen) + (softplus(r.chosen) + softplus(r.rejected)) / 2,
    "sppo_hard": lambda r: ((r.chosen - 0.5).square() + (r.rejected + 0.5).square()) / r.beta**2,
    "apo_zero": lambda r: torch.sigmoid(-r.chosen) + torch.sigmoid(r.rejected),
    "apo_down": lambda r: torch.sigmoid(r.chosen) + torch.sigmoid(-r.margin),
    # Its mean over the pairs is the mean over the step's chosen tokens.
    "sft": lambda r: r.chosen_loss / r.mean_chosen_tokens,
}
