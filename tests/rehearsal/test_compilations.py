"""An epoch of rows of varied lengths compiles a few times, early, and then no more."""

from random import Random

import pytest
import torch
from support import data as tiny, kits, trees
from torch.nn.attention import flex_attention as front

import vlmpack
from vlmpack.models.attention import row_kernels


@pytest.fixture
def graphs():
    torch._dynamo.reset()
    yield []
    torch._dynamo.reset()


@pytest.mark.parametrize("rule", trees.RULES)
def test_of_flex_attention(rule, graphs, monkeypatch):
    def backend(graph, _):
        graphs.append(graph)
        return lambda *_: [torch.empty(1, 1, 1, 1)]

    monkeypatch.setattr(front, "_validate_device", lambda *_: None)  # a CPU has no backward pass
    compiled = torch.compile(front.flex_attention, backend=backend)
    monkeypatch.setattr(row_kernels, "flex_attention", compiled)
    random, counts = Random(0), []
    for length in [1000, 90, 4100, 128, 250, 32768, *random.sample(range(16, 9000), 40)]:
        states = [torch.empty(1, length, count, 64).transpose(1, 2) for count in (4, 2, 2)]
        states = [each.requires_grad_() for each in states]
        row_kernels.flex(states, trees.blocks(rule, length), 0.125)
        counts.append(len(graphs))
    # For the first length, for any one tile, and for more; with a window, also for rows within it.
    assert 0 < counts[5] == counts[-1] <= (5 if rule == "window" else 3)


def test_of_a_compiled_model(graphs):
    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    model, counts, shapes = kits.model("text").train(), [], set()
    data = vlmpack.load(tiny.records(120, images=(0,)), kits.processor("text"))
    compiled = torch.compile(model, backend=backend)
    for batch in vlmpack.Loader(data, model=model, samples_per_step=4, num_workers=0):
        vlmpack.scale_loss(compiled(**batch), batch).backward()
        shapes.add((batch["input_ids"].shape, batch.shares_prefix))
        counts.append(len(graphs))
    assert len(shapes) > 20 and 0 < counts[1] == counts[-1] <= 20
