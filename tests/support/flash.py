"""The real paths to FlashAttention on a CPU, with plain PyTorch in place of the kernels."""

import itertools
from contextlib import contextmanager
from unittest.mock import patch

import torch
from transformers import modeling_flash_attention_utils as utils

from vlmpack.models.attention import row_kernels


def flash_attn_func(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=None):
    distance = torch.arange(q.shape[1])[:, None] - torch.arange(k.shape[1])
    allowed = (distance >= 0) | (not causal)
    if window_size is not None:
        allowed &= distance.abs() <= window_size[0]
    states = (each.transpose(1, 2) for each in (q, k, v))
    return torch.nn.functional.scaled_dot_product_attention(
        *states, allowed, dropout_p, scale=softmax_scale, enable_gqa=True
    ).transpose(1, 2)


def flash_attn_varlen_func(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    dropout_p=0.0,
    softmax_scale=None,
    causal=False,
    window_size=None,
):
    assert cu_seqlens_q.dtype == torch.int32
    assert torch.equal(cu_seqlens_q, cu_seqlens_k)
    assert cu_seqlens_q[[0, -1]].tolist() == [0, len(q)]
    assert max_seqlen_q == max_seqlen_k >= cu_seqlens_q.diff().max()
    how = (dropout_p, softmax_scale, causal, window_size)
    spans = itertools.pairwise(cu_seqlens_q.tolist())
    return torch.cat(
        [flash_attn_func(*(x[None, a:b] for x in (q, k, v)), *how)[0] for a, b in spans]
    )


def use_imitated_flash(model, monkeypatch, *, vision=True):
    kernels = (flash_attn_func, flash_attn_varlen_func, None, utils._pad_input, utils._unpad_input)
    keywords = utils._lazy_define_process_function(flash_attn_varlen_func)
    monkeypatch.setattr(
        utils, "lazy_import_flash_attention", lambda *_: (kernels, (keywords, dict))
    )
    config = model.config if vision else model.config.get_text_config()
    config._attn_implementation = "flash_attention_2"
    return model


def _calls(query, key, value, starts, key_starts, is_causal, window):
    """Each call's places, and its states and mask as FlashAttention's kernels see them."""
    assert query.itemsize == 2 and starts.dtype == key_starts.dtype == torch.int32
    assert is_causal == (window < 0)
    spans = (itertools.pairwise(each.tolist()) for each in (starts, key_starts))
    for (a, b), (c, d) in zip(*spans, strict=True):
        back = torch.arange(d - c)[a - b :, None] - torch.arange(d - c)  # lined up at the end
        hidden = (back < 0) | ((back > window) & (window >= 0))
        k, v = (x[c:d].repeat_interleave(query.shape[1] // key.shape[1], 1) for x in (key, value))
        states = (each.transpose(0, 1).float() for each in (query[a:b], k, v))
        yield slice(a, b), slice(c, d), *states, hidden


@torch.autocast("cpu", enabled=False)
def _forward(query, key, value, starts, key_starts, most, most_keys, _, is_causal, __, **how):
    assert [most, most_keys] == [each.diff().max() for each in (starts, key_starts)]
    assert how["window_size_right"] == 0
    given = query, key, value, starts, key_starts, is_causal, how["window_size_left"]
    output, scale = torch.empty_like(query), how.get("scale") or query.shape[2] ** -0.5
    for own, _, q, k, v, hidden in _calls(*given):
        shares = (q @ k.mT * scale).masked_fill(hidden, -torch.inf).softmax(2)
        output[own] = (shares.to(query.dtype).float() @ v).transpose(0, 1)
    return output, *(torch.empty(0) for _ in range(4))


@torch.autocast("cpu", enabled=False)
def _backward(gradient, query, key, value, output, _, starts, key_starts, *more, **how):
    """It rounds where FlashAttention does."""
    given = query, key, value, starts, key_starts, more[3], how["window_size_left"]
    dq, dk, dv = map(torch.empty_like, (query, key, value))
    scale = how.get("scale") or query.shape[2] ** -0.5
    for own, keys, q, k, v, hidden in _calls(*given):
        shares = (q @ k.mT * scale).masked_fill(hidden, -torch.inf).softmax(2)
        back, out = (each[own].transpose(0, 1).float() for each in (gradient, output))
        scores = (shares * (back @ v.mT - (back * out).sum(2, True))).to(query.dtype).float()
        dq[own] = (scores @ k * scale).transpose(0, 1)
        for into, found in ((dk, scores.mT @ q * scale), (dv, shares.mT @ back)):
            into[keys] = found.unflatten(0, (key.shape[1], -1)).sum(1).transpose(0, 1)
    return dq, dk, dv


@contextmanager
def gpu_path():
    """Send a CPU down the GPU's path, with plain PyTorch for PyTorch's FlashAttention kernels.

    It gives the verdicts of the kernels' trials.
    """
    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        patch.object(row_kernels, "DEVICES", ("cpu",)),
        patch.object(row_kernels, "_usable", {}) as verdicts,
    ):
        library.impl("_flash_attention_forward", _forward, "CPU")
        library.impl("_flash_attention_backward", _backward, "CPU")
        yield verdicts
