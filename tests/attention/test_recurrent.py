"""Recurrent and convolution layers start afresh at each sample, or the batch raises."""

import copy
import logging
import pickle

import numpy as np
import pytest
import torch
import transformers as tf
from accelerate.hooks import ModelHook, add_hook_to_module, remove_hook_from_module
from support import kits, sharing, tiny
from support.tiny_recent import DELTA_RULE, EXPERTS, INDEXER
from support.training import ONE_STEP, check_gradients, run_trainer
from torch.utils.flop_counter import FlopCounterMode

import vlmpack
from vlmpack.models.attention import handover, recurrent, row_kernels
from vlmpack.models.attention.adapter import RowsAdapter
from vlmpack.models.attention.model_types import RUN_BY_SAMPLE
from vlmpack.models.tiny import seeded_model
from vlmpack.packed_rows import PackedRows

recurrent_families = pytest.mark.parametrize("name", sorted(tiny.RECURRENT))
_CONV = {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1}


def stock(name):
    return tiny.build(name, stock=True)[1]


def alone(model, data, batch):
    return torch.cat([model(**data.sample(i)).logits[0] for i in batch.sample_ids[0]])


def plain(batch):
    return {**batch, "position_ids": torch.tensor(batch["position_ids"].tolist())}


@recurrent_families
@torch.no_grad()
def test_forgetting_the_line_raises_where_positions_alone_would_leak(name):
    model, batch = stock(name), kits.batch(name, padding="longest")
    with pytest.raises(vlmpack.UnsupportedModelError, match="use_packed_attention"):
        model(**batch.to("cpu"))
    expected = alone(model, kits.data(name), batch)
    assert (model(**plain(batch)).logits[0] - expected).abs().max() > 1e-2
    prepared = vlmpack.use_packed_attention(vlmpack.use_packed_attention(model))
    unpickled = pickle.loads(pickle.dumps(vlmpack.use_packed_attention(stock(name))))
    for each in (prepared, copy.deepcopy(prepared), unpickled):
        for arguments in (batch, plain(batch)):
            torch.testing.assert_close(each(**arguments).logits[0], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("model_type", sorted(RUN_BY_SAMPLE & {*tf.CONFIG_MAPPING}))
@torch.no_grad()
def test_text_models_with_the_same_layers_work_too(model_type):
    layers = _CONV if "lfm" in model_type else DELTA_RULE | INDEXER
    tokenizer = kits.processor("text")
    rope = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 1.0}
    rope = None if model_type == "lfm3" else rope  # which has one for each kind of layer
    sizes = tiny.text_config(tokenizer, rope_parameters=rope, **layers | EXPERTS)
    config = tf.AutoConfig.for_model(model_type, **sizes)
    model = seeded_model(tf.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)], config, gain=1.0).eval()
    data = vlmpack.load(sharing.forking_records(images=False), tokenizer)
    data.family.check_model(config)
    for share_prefix in (False, True):
        loader = vlmpack.Loader(data, 2000, share_prefix=share_prefix, num_workers=0)
        assert "use_packed_attention" in str(vlmpack.verify(model, loader))
        result = vlmpack.verify(vlmpack.use_packed_attention(copy.deepcopy(model)), loader)
        assert result, result


def test_a_model_named_by_its_folder_needs_no_check(tmp_path):
    kits.processor("text").save_pretrained(tmp_path)
    tf.Lfm2Config().save_pretrained(tmp_path)
    family = pickle.loads(pickle.dumps(vlmpack.family_for(tmp_path)))
    assert family.needs.packed_attention


@recurrent_families
def test_generation_and_padded_batches_are_left_alone(name):
    model, sample = stock(name), kits.data(name).sample(1)
    prompt = {"input_ids": sample["input_ids"], "max_new_tokens": 4, "do_sample": False}
    expected = model.generate(**prompt)
    assert vlmpack.use_packed_attention(model).generate(**prompt).equal(expected)
    padded = kits.loader(name, 6, strategy="pad", padding="longest", max_tokens=400)
    assert vlmpack.verify(model, padded)
    assert vlmpack.verify(stock(name), padded)


@recurrent_families
@torch.no_grad()
def test_rows_with_only_their_positions_stay_apart_whatever_the_cache(name):
    ids = torch.randint(20, 100, (2, 9), generator=torch.Generator().manual_seed(0))
    model, places = stock(name), torch.arange(9)
    expected = model(input_ids=ids).logits
    vlmpack.use_packed_attention(model)
    for cache in ({}, {"use_cache": False}):
        for tokens, positions in [(ids, (1, 1)), (ids, (2, 1)), (ids.view(1, -1), (1, 2))]:
            positions = places.repeat(*positions)
            positions = positions if name == "lfm2-vl" else positions.expand(4, -1, -1)
            found = model(input_ids=tokens, position_ids=positions, **cache).logits
            torch.testing.assert_close(found.view_as(expected), expected, atol=1e-4, rtol=0)


@recurrent_families
@torch.no_grad()
def test_accelerates_hooks_may_come_and_go_after_preparing(name):
    model, batch = vlmpack.use_packed_attention(stock(name)), kits.batch(name, padding="longest")
    expected = alone(stock(name), kits.data(name), batch)
    layers = [each for each in model.modules() if hasattr(each, "_by_sample")]
    assert layers
    for change in (lambda each: add_hook_to_module(each, ModelHook()), remove_hook_from_module):
        list(map(change, layers))
        for found in (model(**batch).logits[0], alone(model, kits.data(name), batch)):
            torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_the_layers_cost_what_the_samples_alone_do():
    def flops(model, batches):
        with FlopCounterMode(display=False) as counter:
            for batch in batches:
                model(**batch)
        return counter.get_total_flops()

    model, data = vlmpack.use_packed_attention(stock("qwen3.5")), kits.data("qwen3.5")
    flops(model, [kits.batch("qwen3.5")])  # with the layers' trial
    samples = flops(model, map(data.sample, data.ids))
    assert flops(model, [kits.batch("qwen3.5", padding="longest")]) <= samples


def random_rows(seed, branches):
    """Two rows of trees that fork anywhere: after one token, twice in a place, and at an end."""
    random, depths = np.random.default_rng(seed), []
    for _ in range(branches):
        fork = random.integers(depths[-1] + 1) if depths and random.random() < 0.8 else 0
        depths += range(fork, fork + random.choice([1, 2, 5, 70]))
    return PackedRows(np.array([depths, np.arange(len(depths)) % 50]))


def layer_of(model_type):
    """A prepared layer with a state that lasts, grouped heads and biases, and its own forward."""
    layers = _CONV | {"conv_bias": True} if "lfm" in model_type else DELTA_RULE | EXPERTS
    sizes = tiny.text_config(kits.processor("text"), **layers | {"linear_num_value_heads": 4})
    config = tf.AutoConfig.for_model(model_type, **sizes)
    model = seeded_model(tf.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)], config, gain=1.0)
    first = model.model.layers[0]
    layer = getattr(first, "conv", None) or first.linear_attn
    for name, weight in layer.named_parameters():
        if name.endswith(("A_log", ".bias")):
            weight.data.fill_(-4.0 if name == "A_log" else 0.5)
    own = layer.forward
    recurrent.isolate_layers(model)
    return layer, own


def check_against_each_path(layer, own, rows):
    generator = torch.Generator().manual_seed(0)
    states = torch.randn(*rows.shape, layer.out_proj.out_features, generator=generator)
    inputs = [states.requires_grad_(), *layer.parameters()]
    paths = [own(states[None, b.row, b.path])[0, len(b.past) :] for b in rows.branches]
    results = [
        [output, *torch.autograd.grad(output, inputs, states.detach())]
        for output in (
            layer(states, packed_rows=RowsAdapter(rows)),
            torch.cat(paths).view_as(states),
        )
    ]
    for found, expected in zip(*results, strict=True):
        assert (found - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("model_type", ["lfm2", "qwen3_next", "qwen3_5_text"])
@pytest.mark.parametrize("devices", [(), ("cpu",)])
def test_any_tree_gets_its_paths_outputs_and_gradients(model_type, devices, monkeypatch):
    monkeypatch.setattr(row_kernels, "DEVICES", devices)  # a GPU's calls are padded
    monkeypatch.setattr(row_kernels, "_usable", {})
    layer, own = layer_of(model_type)
    for seed in range(3):
        check_against_each_path(layer, own, random_rows(seed, 9))
    assert [works for case, works in row_kernels._usable.items() if "handover" in case[0]] == [True]


@pytest.mark.parametrize("fault", [None, "no boundaries", "no gradient of the state"])
def test_the_kernel_is_called_once_a_level_and_is_dropped_if_it_is_wrong(
    fault, monkeypatch, caplog
):
    """Plain PyTorch stands in for flash-linear-attention, which needs a GPU."""
    layer, own = layer_of("qwen3_5_text")
    rule, calls = handover.delta_rule(layer), []

    def kernel(*inputs, g, beta, initial_state, cu_seqlens=None, cu_seqlens_cpu=None, **others):
        calls.append(cu_seqlens)
        if fault == "no gradient of the state" and initial_state is not None:
            initial_state = initial_state.detach()
        if cu_seqlens is None or fault == "no boundaries":
            return rule(*inputs, g, beta, initial_state=initial_state, **others)
        lengths = cu_seqlens_cpu.diff().tolist()
        states = [None] * len(lengths) if initial_state is None else initial_state.split(1)
        pieces = zip(*(each.split(lengths, 1) for each in (*inputs, g, beta)), states, strict=True)
        found = (rule(*piece, initial_state=state, **others) for *piece, state in pieces)
        outputs, ends = zip(*found, strict=True)
        return torch.cat(outputs, 1), torch.cat(ends) if others["output_final_state"] else None

    monkeypatch.setattr(handover, "delta_rule", lambda _: kernel)
    monkeypatch.setattr(row_kernels, "DEVICES", ("cpu",))
    monkeypatch.setattr(row_kernels, "_usable", {})
    with caplog.at_level(logging.WARNING, "vlmpack"):
        check_against_each_path(layer, own, random_rows(0, 9))
    assert ("A slower way" in caplog.text) == bool(fault)
    calls.clear()
    tree = [*range(30), *[*range(20, 28)] * 9]  # a prefix, and ten branches
    check_against_each_path(layer, own, PackedRows(np.array([tree * 3] * 2)))
    assert len(calls) == (0 if fault == "no gradient of the state" else 2)
    assert all((each is None) == bool(fault) for each in calls)


def test_a_layer_that_was_patched_keeps_its_own_forward(monkeypatch):
    monkeypatch.setattr(row_kernels, "_usable", {})
    layer, own = layer_of("lfm2")
    check_against_each_path(layer, own, random_rows(0, 9))  # with the trial of its class
    layer.forward = patched = lambda states, **_: own(states).cumsum(1)
    layer._by_sample.take_rows(None, (), {})
    check_against_each_path(layer, patched, random_rows(0, 9))


def test_the_kernels_trial_leaves_modes_and_gradients_as_they_were(monkeypatch):
    monkeypatch.setattr(row_kernels, "DEVICES", ("cpu",))
    monkeypatch.setattr(row_kernels, "_usable", {})
    monkeypatch.setattr("vlmpack.models.attention.functions.in_one_call", lambda *_: None)
    model = vlmpack.use_packed_attention(stock("qwen3.5"))
    layer = model.model.language_model.layers[0].linear_attn
    layer.out_proj.train()
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(**kits.batch("qwen3.5")).loss
    loss.backward()
    assert row_kernels._usable and layer.out_proj.training and not layer.training
    assert all(weight.grad is not None for weight in layer.parameters())


@pytest.mark.parametrize("name", sorted({"qwen3.5", "qwen4"} & tiny.RECURRENT))
def test_a_layer_that_is_sharded_inside_is_called_once(name, monkeypatch):
    model, batch = vlmpack.use_packed_attention(stock(name)), next(iter(sharing.loader(name, 2)))
    expected, calls = model(**batch).logits, []
    model = vlmpack.use_packed_attention(stock(name))
    monkeypatch.setattr(recurrent.BySample, "_is_sharded_inside", True)
    projection = model.model.language_model.layers[0].linear_attn.out_proj
    projection.register_forward_hook(lambda *_: calls.append(1))
    torch.testing.assert_close(model(**batch).logits, expected, atol=1e-4, rtol=0)
    assert calls == [1]


def test_boundaries_that_do_not_reach_the_layers_raise():
    model = vlmpack.use_packed_attention(stock("qwen3.5"))
    layer = model.model.language_model.layers[0]
    layer.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"packed_rows": None}),
        with_kwargs=True,
        prepend=True,
    )
    with pytest.raises(vlmpack.UnsupportedModelError, match="did not pass"):
        model(**kits.batch("qwen3.5"))


@pytest.mark.parametrize("kind", ["trainer", "sft"])
def test_the_trainers_prepare_the_model(kind, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    data = kits.data("qwen3.5")
    given = {"train_dataset": data, "processing_class": kits.processor("qwen3.5")}
    arguments = ONE_STEP | {"gradient_checkpointing": True}
    run = run_trainer(
        kind, stock("qwen3.5"), tmp_path, arguments=arguments, max_tokens=400, **given
    )
    check_gradients(run.gradients, stock("qwen3.5"), data, data.ids)
