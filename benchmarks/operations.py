"""Count arithmetic, which is the same on any machine."""

import math

import torch
from torch.utils import flop_counter

_ATEN = torch.ops.aten


def counter():
    """PyTorch's, which by itself skips a CPU's attention and overcounts depthwise convolutions."""
    formulas = {
        _ATEN._scaled_dot_product_flash_attention_for_cpu: _attention,
        _ATEN._scaled_dot_product_flash_attention_for_cpu_backward: _attention_backward,
        _ATEN.convolution_backward: _convolution_backward,
    }
    return flop_counter.FlopCounterMode(display=False, custom_mapping=formulas)


def _attention(query, key, value, dropout=0.0, is_causal=False, **_):
    return 4 * math.prod(query) * key[2] // (2 if is_causal else 1)


def _attention_backward(gradient, query, key, value, output, sums, dropout, is_causal, **_):
    return 2 * _attention(query, key, value, dropout, is_causal)


def _convolution_backward(gradient, inputs, weight, *others, **_):
    return 2 * math.prod(gradient) * math.prod(weight[1:]) * sum(others[-1][:2])
