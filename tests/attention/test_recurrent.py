"""Recurrent and convolution layers start afresh at each sample, or the batch raises."""

import copy
import logging
import pickle

import pytest
import torch
import transformers as tf
from support import kits, sharing, tiny
from support.tiny_recent import DELTA_RULE, EXPERTS, INDEXER
from support.training import ONE_STEP, check_gradients, run_trainer
from torch.utils.flop_counter import FlopCounterMode

import vlmpack
from vlmpack.models.attention import recurrent, row_kernels
from vlmpack.models.attention.model_types import RUN_BY_SAMPLE
from vlmpack.models.tiny import seeded_model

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


def test_the_layers_cost_what_the_samples_alone_do():
    def flops(model, batches):
        with FlopCounterMode(display=False) as counter:
            for batch in batches:
                model(**batch)
        return counter.get_total_flops()

    model, data = vlmpack.use_packed_attention(stock("qwen3.5")), kits.data("qwen3.5")
    samples = flops(model, map(data.sample, data.ids))
    assert flops(model, [kits.batch("qwen3.5", padding="longest")]) <= samples


@pytest.mark.parametrize("reads", [True, False])
def test_the_kernel_gets_the_boundaries_and_is_dropped_if_it_leaks(reads, monkeypatch, caplog):
    """Plain PyTorch stands in for the kernels, which need a GPU."""
    module = tf.models.qwen3_5.modeling_qwen3_5
    if not hasattr(module, "causal_conv1d_forward"):
        pytest.skip("this transformers gives the kernels no boundaries")
    rule, calls = module.torch_chunk_gated_delta_rule, []

    def delta_rule(*inputs, g, beta, cu_seqlens=None, seq_idx=None, **others):
        calls.append(cu_seqlens)
        is_cut = cu_seqlens is not None and reads
        lengths = cu_seqlens.diff().tolist() if is_cut else g.shape[1]
        pieces = zip(*(each.split(lengths, 1) for each in (*inputs, g, beta)), strict=True)
        return torch.cat([rule(*piece, **others)[0] for piece in pieces], 1), None

    model = vlmpack.use_packed_attention(stock("qwen3.5"))
    # A state that is gone within a token would hide a leak from a trial on ordinary numbers.
    model.model.language_model.layers[0].linear_attn.A_log.data.fill_(4.0)
    batch = next(iter(sharing.loader("qwen3.5", 2)))
    expected = model(**batch).logits
    monkeypatch.setattr(module, "torch_chunk_gated_delta_rule", delta_rule)
    monkeypatch.setattr(row_kernels, "DEVICES", ("cpu",))
    monkeypatch.setattr(row_kernels, "_usable", {})
    monkeypatch.setattr("vlmpack.models.attention.functions.in_one_call", lambda *_: None)
    with caplog.at_level(logging.WARNING, "vlmpack"):
        model(**batch)
    calls.clear()
    torch.testing.assert_close(model(**batch).logits, expected, atol=1e-4, rtol=0)
    assert (len(calls) == 1, "differs by" not in caplog.text) == (reads, reads)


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
