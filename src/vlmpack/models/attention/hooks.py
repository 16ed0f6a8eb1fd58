"""The hooks that take from a batch what a stock model has no argument for."""

from typing import Any

import torch
from transformers import PreTrainedModel

from vlmpack.errors import UnsupportedModelError
from vlmpack.models.attention.functions import PACKED_EAGER, PACKED_SDPA
from vlmpack.models.attention.joined_videos import NEWLINES, with_newlines
from vlmpack.models.attention.model_types import RUN_BY_SAMPLE
from vlmpack.models.attention.recurrent import TREE, isolate_layers
from vlmpack.models.attention.tree import Tree, TreePositions
from vlmpack.models.row_tensors import TOKEN_COUNTS, VARLEN


def add_hooks(model: torch.nn.Module, decoder: Any) -> None:
    # On the models without a head, since PEFT calls the outer one's forward with no hooks.
    for module in model.modules():
        is_base = isinstance(module, PreTrainedModel) and module.base_model is module
        if is_base and _before not in module._forward_pre_hooks.values():
            module.register_forward_pre_hook(_before, with_kwargs=True)
            if module is decoder.base_model:
                module.register_forward_hook(_after, with_kwargs=True)
    if decoder.config.model_type in RUN_BY_SAMPLE:
        isolate_layers(decoder)


def _before(module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if NEWLINES in kwargs:
        kwargs = with_newlines(module, kwargs)
    config, positions = module.config.get_text_config(decoder=True), kwargs.get("position_ids")
    if isinstance(positions, TreePositions):
        return args, _with_tree(kwargs, config)
    if config.model_type in RUN_BY_SAMPLE and TREE not in kwargs and _may_be_packed(kwargs):
        return args, _with_restarts(args, kwargs, config)
    return args, kwargs


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _with_restarts(args: Any, kwargs: dict[str, Any], config: Any) -> dict[str, Any]:
    """For anyone's positions, of which one row may serve the whole batch."""
    inputs = (*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds"))
    rows = next((len(each) for each in inputs if each is not None), -1)
    tree = Tree.of_restarts(_text_axis(kwargs["position_ids"]).expand(rows, -1))
    # By default a model makes a cache, through which each sample would continue the one before.
    if kwargs.get("use_cache") is None and len(tree.branches) == tree.shape[0]:
        return kwargs
    return _by_sample(kwargs | {"use_cache": False}, tree, config)


def _may_be_packed(kwargs: dict[str, Any]) -> bool:
    """As transformers decides it for attention."""
    positions = kwargs.get("position_ids")
    has_text_axis = positions is not None and (positions.ndim == 2 or len(positions) == 4)
    others = (kwargs.get(name) for name in ("attention_mask", "cache", "past_key_values"))
    return has_text_axis and not kwargs.get("use_cache") and all(each is None for each in others)


def _text_axis(positions: Any) -> Any:
    return positions[0] if positions.ndim == 3 else positions  # M-RoPE has the text's first


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _with_tree(kwargs: dict[str, Any], config: Any) -> dict[str, Any]:
    """Plain positions, with their tree as the attention mask."""
    if kwargs.get("attention_mask") is not None:
        raise UnsupportedModelError(
            "A batch with shared prefixes or for recurrent layers was given an attention_mask, "
            "which cannot keep its samples apart. Give the model the batch as the loader made it."
        )
    positions = torch.Tensor.as_subclass(kwargs["position_ids"], torch.Tensor)
    tree = Tree(_text_axis(positions))
    if tree.has_forks and config._attn_implementation not in (PACKED_SDPA, PACKED_EAGER):
        return kwargs  # whose positions will raise
    plain = kwargs | {"position_ids": positions, "use_cache": False}
    if tree.has_forks:
        plain["attention_mask"] = tree
    return _by_sample(plain, tree, config) if config.model_type in RUN_BY_SAMPLE else plain


def _by_sample(kwargs: dict[str, Any], tree: Tree, config: Any) -> dict[str, Any]:
    if "indexed_attention" in config.layer_types:  # then no layer reads the row's mask
        kwargs = {k: v for k, v in kwargs.items() if k not in ("attention_mask", *VARLEN)}
    return kwargs | {TREE: tree}


def _after(module: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
    tree = kwargs.get(TREE)
    has_such_layers = set(getattr(module.config, "layer_types", None) or ()) - {"full_attention"}
    if tree is not None and has_such_layers and not tree.reached_layers:
        raise UnsupportedModelError(
            f"{type(module).__name__} did not pass the samples' boundaries on to its recurrent "
            'layers, which let them see each other. Train it with strategy="by-length".'
        )
    if TOKEN_COUNTS in kwargs and getattr(output, "router_logits", None):
        output.router_logits = _counted(output.router_logits, kwargs[TOKEN_COUNTS].flatten())


def _counted(layers: tuple[torch.Tensor, ...], counts: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Router logits once for each sample that a token is in, and so without padding."""
    tokens = torch.repeat_interleave(counts)
    if not len(tokens):  # a mean over none would be NaN
        return tuple(each.flatten(0, -2)[:1].detach() for each in layers)
    return tuple(each.flatten(0, -2).index_select(0, tokens.to(each.device)) for each in layers)
