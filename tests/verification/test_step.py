"""`verify`'s training step finds what eval mode hides, and leaves the model as it was."""

import pytest
import torch
import transformers as tf
from support import kits, tiny

import vlmpack
from vlmpack.models.tiny import seeded_model
from vlmpack.verification import runner


def mlp_of(model):
    return model.model.layers[0].mlp


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_leak_in_train_mode_alone_is_found(dtype):
    model = kits.model("text").to(dtype)
    mlp_of(model).register_forward_hook(
        lambda layer, _, out: out + 0.1 * out.cumsum(1) * layer.training
    )
    result = vlmpack.verify(model, kits.loader("text"))
    assert result.faults == ("gradients",)


def test_a_backward_pass_that_mixes_samples_is_found():
    def mixing(_, __, out):
        return out.detach() + (out.cumsum(1) - out.cumsum(1).detach())

    model = kits.model("text")
    mlp_of(model).register_forward_hook(mixing)
    assert vlmpack.verify(model, kits.loader("text")).faults == ("gradients",)


def test_a_tower_that_gets_no_gradient_from_a_packed_row_is_named():
    model = kits.model("llava")
    model.model.multi_modal_projector.register_forward_hook(
        lambda _, __, out: out.detach() if len(out) > 2 else out
    )
    result = vlmpack.verify(model, kits.loader("llava"))
    assert result.faults == ("gradients",)
    assert "vision_tower" in result.step.weight or "projector" in result.step.weight


def test_a_preparation_that_a_change_of_mode_undoes_is_found():
    model = vlmpack.use_packed_attention(kits.model("qwen3.5"))
    layer = model.model.language_model.layers[0]

    def undoing(mode=True):  # as transformers does where it chooses kernels for the mode
        if mode:
            layer.linear_attn = tiny.build("qwen3.5", stock=True)[1].get_submodule(name)
            layer._forward_pre_hooks.clear()
        return torch.nn.Module.train(layer, mode)

    name, layer.train = "model.language_model.layers.0.linear_attn", undoing
    assert not vlmpack.verify(model, kits.loader("qwen3.5"))


@pytest.mark.parametrize(("longest", "fault"), [(0, "inconclusive"), (200, "gradients")])
def test_a_step_that_fails_never_passes(longest, fault):
    def failing(_, __, out):
        if out.requires_grad and out.shape[1] > longest:
            out.register_hook(lambda _: 1 / 0)

    model = kits.model("text")
    mlp_of(model).register_forward_hook(failing)
    result = vlmpack.verify(model, kits.loader("text"))
    assert result.faults == (fault,)
    assert "ZeroDivisionError" in str(result)


@pytest.mark.parametrize("training", [False, True])
def test_weights_gradients_hooks_buffers_and_kernels_stay_as_they_were(training):
    model, loader, ran = kits.model("idefics3").train(training), kits.loader("idefics3"), []
    tiny.enable_checkpointing(model)
    model.model.connector.register_buffer("count", torch.zeros(1))

    def counting(layer, _):
        layer.count += layer.training

    model(**next(iter(loader))).loss.backward()
    model.model.connector.register_forward_pre_hook(counting)
    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(ran.append)

    def state():
        values = {name: each.clone() for name, each in model.state_dict().items()}
        gradients = [weight.grad.clone() for weight in model.parameters()]
        objects = [id(each) for weight in model.parameters() for each in (weight, weight.grad)]
        return (values, gradients), objects, model.training, getattr(model, "kernels_mode", None)

    before = state()
    with torch.inference_mode():
        result = vlmpack.verify(model, loader)
    assert result.passed and result.step.tolerance < 1e-2, result
    torch.testing.assert_close(state()[0], before[0], rtol=0, atol=0)
    assert (state()[1:], ran) == (before[1:], [])


def test_dropout_and_frozen_weights_do_not_blunt_the_comparison():
    config = tf.GPT2Config(vocab_size=len(kits.processor("text")), n_embd=32, n_layer=1, n_head=2)
    llama = kits.model("text").requires_grad_(False)
    llama.model.layers[0].self_attn.attention_dropout = 0.5
    for model in (seeded_model(tf.GPT2LMHeadModel, config, gain=1), llama):
        result = vlmpack.verify(model, kits.loader("text"))
        assert result.passed and result.step.tolerance < 1e-2, result
    assert llama.model.layers[0].self_attn.attention_dropout == 0.5
    assert not any(weight.requires_grad for weight in llama.parameters())


@pytest.mark.parametrize("options", [{"loss_reduction": "sample"}, {"logits": "labels"}], ids=str)
def test_weighted_batches_and_logits_at_the_labels_take_the_step(options):
    result = vlmpack.verify(kits.model("llava"), kits.loader("llava", **options))
    assert result.passed and result.step, result


def test_tf32_in_a_convolution_does_not_fail_a_right_model(monkeypatch):
    def in_tf32(_, arguments):  # cuDNN chooses its algorithm by the number of images
        (pixels,) = arguments
        return (pixels.view(torch.int32) & -(2**13)).view(pixels.dtype) if len(pixels) > 2 else None

    model = kits.model("llava")
    for module in model.modules():
        if isinstance(module, torch.nn.Conv2d):
            module.register_forward_pre_hook(in_tf32)
    assert not vlmpack.verify(model, kits.loader("llava"))
    monkeypatch.setattr(runner, "_TF32_DEVICES", ("cpu",))
    assert (result := vlmpack.verify(model, kits.loader("llava"))), result
