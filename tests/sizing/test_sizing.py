"""The forecast and `fit`."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from support import data as tiny, kits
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


@pytest.mark.parametrize("name", ["idefics3", "qwen2.5-vl", "llava", "gemma4", "text"])
def test_costs_are_the_multiplications_that_the_model_makes(name):
    model, data = kits.model(name), kits.data(name)
    costs, index = costs_of(model.config, data), data.index
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        for sample_id in data.ids:
            model(**data.sample(sample_id))
    linear = (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.convolution)
    counted = sum(counter.get_flop_counts()["Global"].get(each, 0) for each in linear) / 2
    on_tokens = index.tokens.sum() * (costs.token + costs.output)
    assert on_tokens + index.image_tokens.sum() * costs.image_token == pytest.approx(
        counted, rel=0.1
    )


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
    assert gains['logits="labels"'] > 1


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
