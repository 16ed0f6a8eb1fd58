"""The forecast and `fit`."""

from copy import deepcopy

import numpy as np
import peft
import pytest
import torch
from support import data as tiny, kits
from support.sharing import record
from support.tiny import enable_checkpointing
from torch.utils.flop_counter import FlopCounterMode

import vlmpack
from vlmpack.data.preview import preview_sizes
from vlmpack.planning import PlanSettings, Sizes
from vlmpack.sizing.costs import ModelCosts, costs_of
from vlmpack.sizing.forecast import forecast_of
from vlmpack.sizing.memory import capped, peak_bytes


@pytest.fixture(scope="module")
def data():
    return tiny.dataset(300)


def multiplications(model, batches, passes=0):
    """By weights, in a training pass and in `passes` without gradients."""
    with FlopCounterMode(display=False) as counter:
        for batch in batches:
            model(**batch).loss.backward()
            with torch.no_grad():
                for _ in range(passes):
                    model(**batch)
    counts = counter.get_flop_counts()["Global"]
    by_weights = ("mm", "addmm", "convolution", "convolution_backward")
    return sum(counts.get(getattr(torch.ops.aten, each), 0) for each in by_weights) / 2


def with_lora(model):
    layers = r".*(text|language)_model\.layers.*_proj"
    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=layers))


@pytest.mark.parametrize("name", ["idefics3", "qwen2.5-vl", "llava", "gemma4", "text"])
def test_costs_are_the_multiplications_that_the_model_makes(name):
    model, data = kits.model(name), kits.data(name)
    costs, index = costs_of(model.config, data, scoring_passes=1), data.index
    found = index.tokens.sum() * (costs.token + costs.output)
    found += index.image_tokens.sum() * (costs.encoder + costs.projector)
    assert found == pytest.approx(multiplications(model, map(data.sample, data.ids), 1), rel=0.1)


@pytest.mark.parametrize("name", ["qwen2-audio", "voxtral", "qwen2.5-omni"])
def test_an_audio_encoders_cost_is_counted_with_its_padding(name):
    model = kits.model(name)
    records = [
        {"question": "<audio>", "answer": "No", "audio": kits.spoken(n)} for n in (32e3, 64e3)
    ]
    data = vlmpack.load(records, kits.processor(name))
    costs, index = costs_of(model.config, data), data.index
    found = index.image_tokens.sum() * (costs.encoder + costs.projector)
    model.set_attn_implementation("eager")  # whose products are counted
    with FlopCounterMode(display=False) as counter:
        for sample_id in data.ids:
            model(**data.sample(sample_id))
    parts = counter.get_flop_counts().items()
    counted = sum(sum(n.values()) for path, n in parts if path.endswith(("_tower", "projector")))
    assert found + index.images.sum() * costs.window == pytest.approx(3 * counted / 2, rel=0.25)
    assert vlmpack.forecast(vlmpack.Loader(data, model=model), model)


def test_costs_know_what_is_frozen_adapted_and_recomputed(monkeypatch):
    thin = costs_of(with_lora(kits.model("idefics3")), kits.data("idefics3"))
    assert thin == costs_of(kits.model("idefics3").config, kits.data("idefics3"), lora_rank=8)
    monkeypatch.setattr("vlmpack.sizing.costs._LEAST_RANK", 0)
    model, data = with_lora(kits.model("idefics3")).train(), kits.data("idefics3")
    for is_on in (False, True):
        if is_on:
            enable_checkpointing(model.get_base_model())
            model.disable_input_require_grads()  # which gives a frozen tower a backward pass
        costs, index = costs_of(model, data), data.index
        found = index.tokens.sum() * (costs.token + costs.output)
        found += index.image_tokens.sum() * (costs.encoder + costs.projector)
        assert found == pytest.approx(multiplications(model, map(data.sample, data.ids)), rel=0.1)
        assert costs == costs_of(model.config, data, lora_rank=4, gradient_checkpointing=is_on)
    assert costs.kept == costs_of(model.config, data, freeze_vision_tower=True).kept == "output"
    assert costs_of(model.config, data).kept is None


def forecast_for(tokens, batch_size, **settings):
    preview = preview_sizes(Sizes(tokens=np.array(tokens)), PlanSettings(**settings))
    return forecast_of(preview, ModelCosts(), batch_size)


def test_the_forecast_says_when_there_is_no_gain():
    even = forecast_for([100] * 400, 4, max_tokens=1000)
    assert even.lines()[0].count("no gain") == 3
    uneven = forecast_for([100, 900] * 200, 400, max_tokens=1000)
    assert list(uneven.overall.values()) == pytest.approx([1.8, 1.8, 1])
    on_ranks = forecast_for([100, 900] * 200, 1, max_tokens=1000, world_size=8)
    assert on_ranks.then[0].waiting == 0 < on_ranks.now[0].waiting


def test_the_forecast_takes_the_longest_samples_that_a_plan_does():
    longest = 2**31 - 1
    forecast = forecast_for([longest, 9] * 4, 8, max_tokens=longest)
    assert forecast.overall["padded batches"] > 1.9


def test_the_forecast_promises_no_packing_for_a_plan_that_has_none():
    tokens = [100, 400] * 200
    fixed = forecast_for(tokens, 400, max_tokens=800, strategy="pad-max")
    assert fixed.gains == pytest.approx({'strategy="pad-max"': 0.5})
    grouped = forecast_for(tokens, 400, max_tokens=800, strategy="by-length")
    assert grouped.gains == pytest.approx({'strategy="by-length"': 1.6})
    assert "packing" not in str(grouped)


def test_layers_may_differ_in_their_head_size():
    config = type(kits.model("gemma4").config)(text_config={"num_kv_shared_layers": 6})
    costs = costs_of(config, kits.data("text"))
    assert 0 < costs.key_sharing < costs.token / 4 and costs.pair == 3 * 2 * 30 * 8 * 256


def test_only_the_experts_that_a_token_uses_count():
    config, data = deepcopy(kits.model("gemma4").config), kits.data("gemma4")
    text, found = config.get_text_config(), []
    text.enable_moe_block, text.moe_intermediate_size, text.top_k_experts = True, 16, 2
    for text.num_experts in (2, 8):
        found.append(costs_of(config, data).token)
    assert found[1] == pytest.approx(found[0], rel=0.05)


def test_the_forecast_gives_each_gain_apart():
    model, records = kits.model("idefics3"), kits.records()[:1] * 5
    repeated = vlmpack.Loader(vlmpack.load(records, kits.processor("idefics3")), 4096)
    gains = vlmpack.forecast(repeated, model).gains
    assert gains["packing"] == pytest.approx(1, abs=0.25)
    assert gains["share_prefix"] > 3
    assert gains["each image once a pass"] == pytest.approx(1)


def forecast_on(records, name="idefics3", loading=None, **how):
    data = vlmpack.load(records, kits.processor(name))
    loader = vlmpack.Loader(data, 4096, **loading or {})
    return vlmpack.forecast(loader, kits.model(name), batch_size=1, **how)


def test_data_that_repeats_nothing_gains_only_from_a_frozen_towers_later_epochs():
    records = [record([(n, (64, 64))], (f"{n}?", "Yes")) for n in range(4)]
    assert forecast_on(records).overall["padded batches"] == pytest.approx(1, abs=0.03)
    one, three = (forecast_on(records, lora_rank=4, epochs=n) for n in (1, 3))
    assert one.gains["vision_cache"] == pytest.approx(1)
    assert three.then[-1].tower == pytest.approx(one.then[-1].tower / 3)
    assert three.later_epochs.tower == 0 and "from the second epoch" in str(three)
    off = forecast_on(records, loading={"vision_cache": False}, lora_rank=4, epochs=3)
    assert "vision_cache" not in off.gains and off.later_epochs is None


def test_an_image_after_different_text_counts_once_a_pass():
    records = [record([(n, (64, 64)), (9, (64, 64))], ("Alike?", "No")) for n in range(4)]
    for loading in ({}, {"model": kits.model("idefics3")}):
        found = forecast_on(records, loading=loading)
        assert found.then[-1].tower == pytest.approx(found.now[0].tower * 5 / 8)


def test_a_pairs_prompt_counts_twice_without_vlmpack():
    pairs = [{"prompt": f"{n} is red. " * 40, "chosen": "Yes", "rejected": "No"} for n in range(4)]
    assert 1.9 < forecast_on(pairs, "text").overall["padding-free batches"] < 2


def test_the_key_sharing_layers_gain_is_what_is_counted():
    model, data = vlmpack.use_packed_attention(kits.model("gemma4")), kits.data("gemma4")
    loader = vlmpack.Loader(data, 4096, logits="labels")
    *_, before, after = vlmpack.forecast(loader, model).then
    batches, index = list(loader), data.index
    saved = multiplications(kits.model("gemma4"), batches) - multiplications(model, batches)
    share = 1 - after.language_model / before.language_model
    assert share * index.tokens.sum() * costs_of(model, data).token == pytest.approx(
        saved, rel=0.05
    )


def test_a_cpus_peak_counts_what_is_alive_at_once():
    held = torch.zeros(1000, dtype=torch.uint8)

    def work():
        for _ in range(5):
            (held[:500].repeat(4) + 1).sum(dtype=torch.uint8)

    assert peak_bytes(work, held.device, [held], 10**6) == 5000
    assert peak_bytes(work, held.device, [held], 4999) is None


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("Triton Error [CUDA]: out of memory"),
        MemoryError(),
    ],
)
def test_any_lack_of_memory_means_that_a_step_does_not_fit(error):
    def work():
        raise ValueError("as torch.compile wraps it") from error

    cpu = torch.device("cpu")
    assert peak_bytes(work, cpu, [], 1e9) is None
    assert peak_bytes(lambda: torch.empty(2**60, dtype=torch.uint8), cpu, [], 1e9) is None
    with pytest.raises(ZeroDivisionError):
        peak_bytes(lambda: 1 / 0, cpu, [], 1e9)


def test_a_card_is_capped_during_the_trials_only(monkeypatch):
    fractions = [0.95]
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (60, 80))
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda _: fractions[-1])
    monkeypatch.setattr(
        torch.cuda, "set_per_process_memory_fraction", lambda share, _: fractions.append(share)
    )
    with pytest.raises(MemoryError), capped(torch.device("cuda", 0), 40):
        raise MemoryError
    assert fractions == [0.95, 0.5, 0.95]


def test_fit_finds_budgets_that_hold_every_batch_and_changes_no_weight():
    data, model = tiny.dataset(60), tiny.model().eval()
    before = [weight.clone() for weight in model.parameters()]
    roomy = vlmpack.fit(model, data, memory_gb=10, most_tokens=1024)
    assert (roomy.budgets["max_tokens"], roomy.is_limited_by_memory) == (1024, False)
    tight = vlmpack.fit(model, data, memory_gb=roomy.peak_gb * 0.8)
    assert tight.is_limited_by_memory
    assert tight.budgets["max_tokens"] < 1024
    assert tight.epoch_seconds == pytest.approx((60 - tight.left_out) / tight.samples_per_second)
    assert all(map(torch.equal, before, model.parameters()))
    assert not model.training

    optimizer = torch.optim.AdamW(model.train().parameters())

    def epoch():
        for batch in vlmpack.Loader(data, logits="labels", seed=5, **tight.budgets):
            model(**batch).loss.backward()
            optimizer.step()

    assert peak_bytes(epoch, torch.device("cpu"), model.parameters(), tight.memory_gb * 1e9)
    with pytest.raises(vlmpack.SettingsError, match="Not even rows of"):
        vlmpack.fit(model, data, memory_gb=1e-6)


def test_fit_keeps_float16_weights_and_meets_samples_per_step():
    model = tiny.model().half()
    before = [weight.clone() for weight in model.parameters()]
    found = vlmpack.fit(model, tiny.dataset(8), memory_gb=10, most_tokens=512, samples_per_step=1)
    assert found.samples_per_step == 1
    assert found.grad_accum == 1
    assert all(map(torch.equal, before, model.parameters()))
