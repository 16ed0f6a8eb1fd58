"""The hooks that take from a batch what a stock model has no argument for."""

from typing import Any, NoReturn

import numpy as np
import torch

from vlmpack.errors import UnsupportedModelError
from vlmpack.models.attention.adapter import RowsAdapter
from vlmpack.models.attention.audio_hooks import add_audio_hooks
from vlmpack.models.attention.functions import PACKED_EAGER, PACKED_SDPA
from vlmpack.models.attention.joined_videos import NEWLINES, with_newlines
from vlmpack.models.attention.key_sharing import skip_unread_tokens
from vlmpack.models.attention.model_types import RUN_BY_SAMPLE
from vlmpack.models.attention.recurrent import isolate_layers
from vlmpack.models.calling import fields_of
from vlmpack.models.guards import (
    ForOwnLoss,
    ForPreparedModel,
    are_packed,
    forbid_backward,
    unguarded,
)
from vlmpack.models.liger import cut_states
from vlmpack.models.output_layer import defer_logits
from vlmpack.models.patch_embedding import embed_patches_by_product
from vlmpack.models.row_tensors import VARLEN
from vlmpack.models.wrappers import transformers_models
from vlmpack.packed_rows import PACKED_ROWS, PackedRows, on_device


def add_hooks(model: torch.nn.Module, decoder: Any) -> None:
    models = transformers_models(model)
    for module in models:
        # On the models without a head, since PEFT calls the outer one's forward with no hooks.
        holds_text = module.config.get_text_config(decoder=True) is decoder.config
        holds_text &= module.config.model_type != "qwen2_audio"  # whose loss would read our mask
        is_new = _before not in module._forward_pre_hooks.values()
        if module.base_model is module and holds_text and is_new:
            module.register_forward_pre_hook(_before, with_kwargs=True)
            if module is decoder.base_model:
                module.register_forward_hook(_after, with_kwargs=True)
    for outer in (model, models[0]):
        if _guard_loss not in outer._forward_hooks.values():
            outer.register_forward_hook(_guard_loss, with_kwargs=True)
    if decoder.config.model_type in RUN_BY_SAMPLE:
        isolate_layers(decoder)
    embed_patches_by_product(model)
    add_audio_hooks(model)
    defer_logits(model)
    skip_unread_tokens(model, decoder)


def _before(module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if NEWLINES in kwargs:
        kwargs = with_newlines(module, kwargs)
    mask, given = kwargs.get("attention_mask"), kwargs.get(PACKED_ROWS)
    is_done = isinstance(given, RowsAdapter) or not (mask is None or torch.is_tensor(mask))
    # Generation stays in one compiled graph.
    if is_done or (given is None and _has_cache(kwargs)):
        return args, kwargs
    return args, _with_rows(args, kwargs, module.config.get_text_config(decoder=True))


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _with_rows(args: Any, kwargs: dict[str, Any], config: Any) -> dict[str, Any]:
    """The arguments for packed rows, with their adapter as the attention mask."""
    candidates = (*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds"))
    tokens = next((each for each in candidates if each is not None), None)
    rows = kwargs.get(PACKED_ROWS)
    if tokens is None or (rows is None and (rows := _rows_by_positions(tokens, kwargs)) is None):
        return kwargs
    _check_unchanged(rows, tokens, kwargs)
    is_ours = config._attn_implementation in (PACKED_SDPA, PACKED_EAGER)
    if rows.has_forks and not is_ours:
        return kwargs  # whose positions will raise
    # Indexed attention is run by sample, and then no layer reads the row's mask.
    is_indexed = "indexed_attention" in (getattr(config, "layer_types", None) or ())
    adapter = RowsAdapter(rows)
    unread = VARLEN if is_ours or is_indexed else ()  # which a vision tower could take for its own
    return {name: value for name, value in kwargs.items() if name not in unread} | {
        PACKED_ROWS: adapter,
        "attention_mask": adapter if is_ours and not is_indexed else None,
        "position_ids": unguarded(kwargs["position_ids"]),
        "use_cache": False,  # through a cache, each sample would continue the one before
    }


def _rows_by_positions(tokens: torch.Tensor, kwargs: dict[str, Any]) -> PackedRows | None:
    """For a call without `packed_rows`, which costs a copy from the device. None if unpacked."""
    positions, mask = kwargs.get("position_ids"), kwargs.get("attention_mask")
    is_tree = isinstance(positions, ForPreparedModel)
    is_packed = is_tree or are_packed(tokens)
    if positions is None or (positions.ndim == 3 and len(positions) != 4):
        return _refuse("without its position_ids") if is_packed else None
    if mask is not None and (mask.ndim != 2 or not (is_packed or mask.all())):
        return None  # the caller's own mask says what belongs together
    text = unguarded(positions[0] if positions.ndim == 3 else positions)  # M-RoPE has it first
    found = text.expand(len(tokens), -1).cpu().numpy()
    if is_tree and (np.diff(found, prepend=-1) > 1).any():
        _refuse("with its position_ids changed or cut")
    rows = PackedRows(found) if is_tree else PackedRows.of_restarts(found)
    return rows if is_packed or rows.is_packed else None


def _check_unchanged(rows: PackedRows, tokens: torch.Tensor, kwargs: dict[str, Any]) -> None:
    if tokens.shape[:2] != rows.shape or _has_cache(kwargs):
        _refuse("with tokens cut off or put before its rows, as by PEFT's prompt or prefix tuning")
    if kwargs.get("position_ids") is None:
        _refuse("without its position_ids")
    if (mask := kwargs.get("attention_mask")) is not None:
        needed = np.concatenate([np.empty(0, np.int64), *(path for _, path in rows.sequences)])
        places = needed if len(needed) else slice(None)
        if mask.shape != rows.shape or not mask.cpu().flatten()[places].all():
            _refuse("with an attention_mask that hides some of its samples' tokens, or is not 2-D")


def _refuse(how: str) -> NoReturn:
    raise UnsupportedModelError(
        f"A packed batch reached the model {how}, so its samples cannot be kept apart. Give the "
        'model the batch as the loader made it, as in model(**batch), or use strategy="by-length".'
    )


def _has_cache(kwargs: dict[str, Any]) -> bool:
    return kwargs.get("cache") is not None or kwargs.get("past_key_values") is not None


def _after(module: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
    cut_states(module, kwargs.get("logits_to_keep"), output)
    adapter = kwargs.get(PACKED_ROWS)
    if not isinstance(adapter, RowsAdapter):
        return
    kinds = set(getattr(module.config, "layer_types", None) or ()) - {"full_attention"}
    if module.config.model_type in RUN_BY_SAMPLE and kinds and not adapter.reached_layers:
        raise UnsupportedModelError(
            f"{type(module).__name__} did not pass the samples' boundaries on to its recurrent "
            'layers, which let them see each other. Train it with strategy="by-length".'
        )
    if getattr(output, "router_logits", None) and adapter.rows.has_roles:
        output.router_logits = _counted(output.router_logits, adapter.rows)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _counted(layers: tuple[torch.Tensor, ...], rows: PackedRows) -> tuple[torch.Tensor, ...]:
    """Router logits once for each sample that a token is in, and so without padding."""
    if not rows.sequences:  # a mean over none would be NaN
        return tuple(each.flatten(0, -2)[:1].detach() for each in layers)
    tokens = on_device(np.concatenate([path for _, path in rows.sequences]), layers[0].device)
    return tuple(each.flatten(0, -2).index_select(0, tokens.to(each.device)) for each in layers)


def _guard_loss(module: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
    """For a fused loss of any library, which the labels themselves cannot see."""
    if isinstance(kwargs.get("labels"), ForOwnLoss):
        loss = fields_of(output).get("loss")
        if loss is not None:
            forbid_backward(loss)
