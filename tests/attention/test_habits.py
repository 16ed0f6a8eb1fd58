"""Whatever a loop does to a packed batch or a prepared model, the result is exact or an error."""

import pytest
import torch
from peft import PrefixTuningConfig, PromptTuningConfig, get_peft_model
from support import kits, sharing

import vlmpack


def without(*names):
    return lambda batch: {name: value for name, value in batch.items() if name not in names}


def with_mask(make):
    return lambda batch: {**batch, "attention_mask": make(batch["input_ids"])}


HARMLESS = {
    "a mask of ones": with_mask(torch.ones_like),
    "no use_cache": without("use_cache"),
    "use_cache on": lambda batch: {**batch, "use_cache": True},
    "picked keys": without("use_cache", "packed_rows"),
    "picked keys and a mask": lambda batch: with_mask(torch.ones_like)(
        without("use_cache", "packed_rows")(batch)
    ),
}
HARMFUL = {
    "no positions": without("position_ids"),
    "only the usual keys": without("position_ids", "use_cache", "packed_rows"),
    "copies of the usual keys": lambda batch: {
        name: batch[name].clone() for name in ("input_ids", "labels")
    },
    "a mask with holes": with_mask(lambda ids: ids % 2),
    "a causal square": with_mask(lambda ids: torch.ones(1, 1, *ids.shape[1:] * 2).tril().bool()),
    "cut": lambda batch: {
        **batch,
        **{name: batch[name][..., 3:] for name in ("input_ids", "labels", "position_ids")},
    },
}


@pytest.mark.parametrize("name", ["text", "qwen2.5-vl", "qwen3.5"])
@pytest.mark.parametrize("share_prefix", [False, True])
@torch.no_grad()
def test_a_changed_batch_is_exact_or_raises(name, share_prefix):
    model = vlmpack.use_packed_attention(kits.model(name))
    batch = next(iter(sharing.loader(name, share_prefix=share_prefix))).to("cpu")
    expected = model(**batch).logits
    for habit, change in HARMLESS.items():
        assert model(**change(batch)).logits.equal(expected), habit
    for change in HARMFUL.values():
        with pytest.raises(vlmpack.UnsupportedModelError, match="A packed batch reached"):
            model(**change(batch))


@pytest.mark.filterwarnings("ignore:Position ids are not supported")
@pytest.mark.parametrize("method", [PromptTuningConfig, PrefixTuningConfig])
def test_tokens_that_an_adapter_puts_before_the_row_raise(method):
    model = vlmpack.use_packed_attention(kits.model("text"))
    tuned = get_peft_model(model, method(num_virtual_tokens=3, task_type="CAUSAL_LM"))
    with pytest.raises(vlmpack.UnsupportedModelError, match="prompt or prefix tuning"):
        tuned(**kits.batch("text"))


def test_checking_a_model_changes_only_later_loaders():
    data = vlmpack.load(kits.records(images=False), kits.processor("text"))
    before = vlmpack.Loader(data, 600, num_workers=0)
    data.family.check_model(kits.model("lfm2-vl").config.get_text_config())
    after = vlmpack.Loader(data, 600, num_workers=0)
    kinds = [type(next(iter(loader))["position_ids"]).__name__ for loader in (before, after)]
    assert kinds == ["Tensor", "ForPreparedModel"]


def test_the_models_own_loss_cannot_train_on_pairs():
    pairs = [{"prompt": "Is it red?", "chosen": "Yes", "rejected": "No"}]
    batch = vlmpack.load(pairs, kits.processor("text")).sample(0)
    outputs = vlmpack.use_packed_attention(kits.model("text"))(**batch)
    with pytest.raises(vlmpack.SettingsError, match="only the chosen answers"):
        outputs.loss.backward(retain_graph=True)
    chosen, rejected = vlmpack.pair_logprobs(outputs, batch)
    (rejected - chosen).sum().backward()


def test_a_fused_loss_cannot_ignore_weights_either():
    def fused(logits, labels, **_):
        return -logits[:, :-1].log_softmax(2).gather(2, labels[:, 1:, None].clamp(min=0)).mean()

    model = vlmpack.use_packed_attention(kits.model("text"))
    model.loss_function = fused
    with pytest.raises(vlmpack.SettingsError, match="loss weights"):
        model(**kits.batch("text", loss_reduction="sample")).loss.backward()


def test_weights_work_where_ddp_looks_for_unused_parameters(tmp_path):
    batch, dist = kits.batch("text", loss_reduction="sample"), torch.distributed
    model, expected = (vlmpack.use_packed_attention(kits.model("text")) for _ in range(2))
    vlmpack.scale_loss(expected(**batch), batch).backward()
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        wrapped = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
        vlmpack.scale_loss(wrapped(**batch), batch).backward()
    finally:
        dist.destroy_process_group()
    torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (model, expected)))
