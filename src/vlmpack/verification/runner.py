"""Run the user's model, keep little of what it returns, and leave it as it was."""

import inspect
import random
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from vlmpack.errors import SettingsError, UnsupportedModelError
from vlmpack.models.attention.packed import find_decoder
from vlmpack.models.calling import Forward, caller, fields_of
from vlmpack.models.modes import in_mode
from vlmpack.models.row_tensors import IGNORE_INDEX
from vlmpack.models.wrappers import is_sharded, unwrapped
from vlmpack.verification.reference import ModelInputs

_KEPT_LOGITS = 1024  # per token; a row's full logits would take gigabytes
_LOSS_TOKENS = 256
# There, float32 convolutions and Triton's kernels round to TF32 by default.
_TF32_DEVICES = ("cuda",)
_TF32_PRECISION = 2.0**-10


@dataclass(frozen=True, eq=False, kw_only=True)
class Output:
    """What is kept of one forward pass.

    `logits` covers evenly spaced ids of the vocabulary, as (ids, rows, length), less each token's
    mean. `positions` are those that reached the rotary embedding, and `images` the vision tower's
    output. `summed_loss` is the cross-entropy over `targets` tokens, computed here to check the
    model's `loss`.
    """

    logits: torch.Tensor
    finite: bool
    positions: torch.Tensor | None
    images: Any
    loss: float | None
    summed_loss: float
    targets: int


class Runner:
    """Calls a model without the wrappers that would wait for other ranks or compile again."""

    def __init__(self, model: nn.Module, forward: Forward | None = None) -> None:
        if not isinstance(model, nn.Module):
            raise SettingsError(f"verify needs a torch.nn.Module, not a {type(model).__name__}.")
        model = unwrapped(model)
        weights = [weight for weight in model.parameters() if is_plain_float(weight)]
        if not weights or is_sharded(model):
            raise SettingsError(
                f"{type(model).__name__} lacks some of its weights in this process, and cannot "
                "run without the other ranks. Call verify before FSDP or ZeRO-3 shards the model."
            )
        self.model = model
        self.device = weights[0].device
        self._dtype = max(weights, key=lambda weight: weight.numel()).dtype
        quantised = {getattr(module, "compute_dtype", None) for module in model.modules()}
        self._dtypes = {each for each in quantised if isinstance(each, torch.dtype)}
        self._dtypes |= {weight.dtype for weight in weights}
        decoder = find_decoder(model)
        self.attention = str(decoder.config._attn_implementation) if decoder else "own attention"
        self._parameters = inspect.signature(model.forward).parameters
        self._call, self.has_own_forward = caller(forward), forward is not None
        self._vocabulary: int | None = None

    @property
    def dtype(self) -> torch.dtype:
        """What the model computes in."""
        kind = self.device.type
        return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else self._dtype

    @property
    def precision(self) -> float:
        """The coarsest rounding anywhere in the model."""
        steps = [torch.finfo(dtype).eps for dtype in (self.dtype, *self._dtypes)]
        return max(*steps, _TF32_PRECISION if self.device.type in _TF32_DEVICES else 0)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Eval mode with no gradients. Modes and random state are put back afterwards."""
        # Qwen-VL keeps `rope_deltas` from any pass in which it makes its own positions.
        deltas = {m: m.rope_deltas for m in self.model.modules() if "rope_deltas" in vars(m)}
        python_state, numpy_state = random.getstate(), np.random.get_state()  # noqa: NPY002
        gpus = [self.device] if self.device.type == "cuda" else []
        try:
            # Through train mode, since a change of mode can replace a model's functions.
            with torch.random.fork_rng(devices=gpus), in_mode(self.model, training=True):
                self.model.eval()
                with torch.inference_mode(False), torch.no_grad():
                    yield
        finally:
            torch.clear_autocast_cache()  # weights that were cast here would get no gradient
            for module, value in deltas.items():
                module.rope_deltas = value
            random.setstate(python_state)
            np.random.set_state(numpy_state)  # noqa: NPY002

    def alone(self, arguments: ModelInputs, *, jitter: bool = False) -> Output:
        """Run one sample with the model's own positions. `jitter` adds noise of rounding's size."""
        with self.jittered() if jitter else nullcontext():
            return self.run(self.lone_arguments(arguments))

    def lone_arguments(self, arguments: ModelInputs) -> ModelInputs:
        given = {**arguments, "use_cache": False}
        wants = {} if self.has_own_forward else self._parameters
        if "position_ids" in wants and wants["position_ids"].default is inspect.Parameter.empty:
            given.setdefault("position_ids", torch.arange(given["input_ids"].shape[1])[None])
        if "input_ids" in wants and not any(p.kind is p.VAR_KEYWORD for p in wants.values()):
            given = {name: value for name, value in given.items() if name in wants}
        return given

    @contextmanager
    def jittered(self) -> Iterator[None]:
        """Add noise of rounding's size to the embeddings of tokens and patches."""
        with ExitStack() as hooks:
            for module in self.model.modules():
                if isinstance(module, nn.Embedding | nn.Conv2d | nn.Conv3d):
                    hooks.enter_context(module.register_forward_hook(self._jitter))
            yield

    def rerun(self, arguments: ModelInputs, earlier: Output) -> Output:
        """Run other text with the same images, reusing the vision tower's output if possible."""
        if earlier.images is not None and "pixel_values_videos" not in arguments:
            encoded = {"pixel_values": None, "mm_encoder_outputs": {"image": earlier.images}}
            with suppress(UnsupportedModelError):
                output = self.run({**arguments, **encoded})
                if output.images is earlier.images:  # or else a wrapper has dropped them
                    return output
        return self.run(arguments)

    def run(self, arguments: ModelInputs, targets: torch.Tensor | None = None) -> Output:
        length = arguments["input_ids"].shape[1]
        positions: list[torch.Tensor] = []

        def note_positions(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            found = kwargs.get("position_ids", args[1] if len(args) > 1 else None)
            if isinstance(found, torch.Tensor) and found.ndim > 1 and found.shape[-1] == length:
                positions[:] = [found.cpu()]  # the language model's come after the tower's

        with ExitStack() as hooks:
            for name, module in self.model.named_modules():
                if name.endswith("rotary_emb"):
                    hook = module.register_forward_pre_hook(note_positions, with_kwargs=True)
                    hooks.enter_context(hook)
            fields = self.call(arguments)

        logits = self.logits(fields, arguments)
        kept = logits[..., :: -(-logits.shape[-1] // _KEPT_LOGITS)].float().cpu().movedim(-1, 0)
        # A mixture-of-experts model adds `aux_loss` to its loss, so that loss cannot be checked.
        loss = fields.get("loss") if fields.get("aux_loss") is None else None
        return Output(
            logits=kept - kept.mean(0),
            finite=bool(logits.amax().isfinite() & kept.isfinite().all()),
            positions=positions[0] if positions else None,
            images=fields.get("image_outputs"),
            loss=None if loss is None else float(loss),
            summed_loss=0.0 if targets is None else float(summed_cross_entropy(logits, targets)),
            targets=0 if targets is None else int((targets[:, 1:] != IGNORE_INDEX).sum()),
        )

    def call(self, arguments: ModelInputs) -> Mapping[str, Any]:
        """The model's named outputs. Whatever it raises becomes an UnsupportedModelError."""
        try:
            given = {name: self._to_device(value) for name, value in arguments.items()}
            return fields_of(self._call(self.model, given))
        except Exception as error:  # a model can raise anything
            rows, length = arguments["input_ids"].shape
            raise UnsupportedModelError(
                f"{type(self.model).__name__} raised {type(error).__name__} on {rows} x "
                f"{length} tokens with the arguments {', '.join(arguments)}: {error}"
            ) from error

    def logits(self, fields: Mapping[str, Any], arguments: ModelInputs) -> torch.Tensor:
        if fields.get("logits") is None:
            raise SettingsError(
                f"{type(self.model).__name__} returns no logits of rows x length x vocabulary. "
                "Verify the model with its language-model head."
            )
        # Prompt tuning puts tokens of its own in front.
        logits: torch.Tensor = fields["logits"][:, -arguments["input_ids"].shape[1] :]
        self._vocabulary = self._vocabulary or logits.shape[-1]
        if logits.shape[-1] != self._vocabulary:
            raise SettingsError(
                f"{type(self.model).__name__} returned {self._vocabulary} values a token, and then "
                f"{logits.shape[-1]}. Pass a forward that returns logits with or without labels."
            )
        return logits

    def _to_device(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        return value.to(self.device, self._dtype if value.is_floating_point() else None)

    def _jitter(self, _: nn.Module, __: Any, output: torch.Tensor) -> torch.Tensor:
        draws = torch.rand(output.shape, generator=torch.Generator().manual_seed(0)) * 2 - 1
        return (output * (1 + self.precision * draws.to(output.device))).to(output.dtype)


def is_plain_float(weight: torch.Tensor) -> bool:
    return weight.is_floating_point() and weight.dtype.itemsize > 1  # float8 is only storage


def summed_cross_entropy(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """`targets` are labels, aligned with the tokens that they should equal."""
    following = targets[:, 1:].as_subclass(torch.Tensor).to(logits.device)
    at = (following != IGNORE_INDEX).nonzero().unbind(1)
    pieces = zip(logits[at].split(_LOSS_TOKENS), following[at].split(_LOSS_TOKENS), strict=True)
    losses = [nn.functional.cross_entropy(own.float(), ids, reduction="sum") for own, ids in pieces]
    return torch.stack(losses).sum()
