"""Per-sample attention gives what the dense mask gives, at the cost of the samples' squares."""

import pickle
import sys

import pytest
import torch
import transformers as tf
from support import chats, kits, tiny
from support.chats import ask, image
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

import vlmpack
from vlmpack.compat import types_that_leak_here
from vlmpack.models.attention import block_mask
from vlmpack.models.tiny import seeded_model

pytestmark = pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
SIZES = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 8,
    "vocab_size": 16,
    "pad_token_id": 0,
}


def text_model(prefix, **settings):
    config = getattr(tf, f"{prefix}Config")(**SIZES | settings)
    return seeded_model(getattr(tf, f"{prefix.removesuffix('Text')}ForCausalLM"), config, gain=2)


def text_batch(*rows):
    positions = torch.stack([torch.cat([torch.arange(n) for n in row]) for row in rows])
    ids = torch.randint(1, 16, positions.shape, generator=torch.Generator().manual_seed(0))
    return {"input_ids": ids, "labels": ids, "position_ids": positions, "use_cache": False}


def logits_and_gradients(model, batch):
    model.zero_grad()
    output = model.train()(**batch)
    output.loss.backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {"logits": output.logits, **gradients}


class Allocations(TorchDispatchMode):
    """Counts the elements of every tensor that an operation makes, other than views."""

    total = largest = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        sizes = [each.numel() for each in tree_leaves(result) if torch.is_tensor(each)]
        if sizes and not function.is_view:
            self.total, self.largest = self.total + sum(sizes), max(self.largest, *sizes)
        return result


@pytest.fixture
def found_blocks(monkeypatch):
    """Each result of a search for the samples' boundaries."""
    found, search = [], block_mask._find_blocks

    def noted(*args, **kwargs):
        found.append(search(*args, **kwargs))
        return found[-1]

    monkeypatch.setattr(block_mask, "_find_blocks", noted)
    return found


@pytest.mark.parametrize("name", tiny.FAMILIES)
def test_logits_and_gradients_equal_the_dense_masks(name, found_blocks):
    dense, packed = kits.model(name), vlmpack.use_packed_attention(kits.model(name))
    for rows, reentrant in [(1, None), (2, False), (3, True)]:
        if reentrant is not None:
            for model in (dense, packed):
                model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        batch = kits.batch(name, rows, padding="longest" if rows == 3 else None)
        found_blocks.clear()
        found, expected = (logits_and_gradients(model, batch) for model in (packed, dense))
        torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-3)
        # Once for each kind of layer, and not again for a layer or for its recomputation.
        assert len(found_blocks) == (2 if "gemma" in name else 0 if name == "qwen4" else 1)
        assert all(len(blocks.rows.branches) >= len(kits.data(name)) for blocks in found_blocks)


@pytest.mark.parametrize(
    ("prefix", "settings"),
    [
        ("Mistral", {"sliding_window": 5}),
        ("Gemma2", {"sliding_window": 5, "attn_logit_softcapping": 0.5}),
        ("GptOss", {"sliding_window": 5, "num_local_experts": 2, "num_experts_per_tok": 2}),
    ],
    ids=["sliding window", "soft-capping", "sinks"],
)
def test_other_attention_formulas_are_kept(prefix, settings, found_blocks):
    dense, packed = (text_model(prefix, **settings) for _ in range(2))
    if dense.config.model_type in types_that_leak_here():
        pytest.skip("this transformers' model is refused")
    dense.set_attn_implementation("eager")
    batch = text_batch([1, 12, 3, 8], [24], [2, 21, 1])
    found = logits_and_gradients(vlmpack.use_packed_attention(packed), batch)
    torch.testing.assert_close(found, logits_and_gradients(dense, batch), atol=1e-4, rtol=1e-3)
    assert found_blocks[0].merged.queries == [1, 12, 3, 8, 24, 2, 21, 1]


def test_fused_attention_refuses_soft_capping_that_it_would_drop():
    model = vlmpack.use_packed_attention(text_model("Gemma2", attn_logit_softcapping=0.5))
    model.config._attn_implementation = "vlmpack_sdpa"
    with pytest.raises(vlmpack.UnsupportedModelError, match=r"soft-capping.*vlmpack_eager"):
        model(**text_batch([3, 4]))


def test_models_that_it_cannot_serve_are_refused():
    with pytest.raises(vlmpack.UnsupportedModelError, match="holds no transformers model"):
        vlmpack.use_packed_attention(torch.nn.Linear(2, 2))
    mamba = seeded_model(tf.MambaForCausalLM, tf.MambaConfig(**SIZES))
    with pytest.raises(vlmpack.UnsupportedModelError, match="mamba cannot be packed"):
        vlmpack.use_packed_attention(mamba)


@pytest.mark.parametrize("prefix", ["Llama", "Mistral"])
def test_memory_traffic_grows_with_the_samples_and_not_with_the_row_squared(prefix):
    def counted(model, samples):
        with Allocations() as allocations:
            model(**text_batch([32] * samples)).loss.backward()
        return allocations

    dense, packed = (text_model(prefix, sliding_window=8, num_hidden_layers=1) for _ in range(2))
    vlmpack.use_packed_attention(packed)
    short, long = counted(packed, 8), counted(packed, 32)
    assert long.total <= 4.05 * short.total  # a slice for each sample would make this 6 or more
    assert long.largest <= 1024 * 32
    assert counted(dense, 32).largest >= 1024**2


def test_arithmetic_is_the_sum_of_the_squares():
    def flops(*row):
        counter = FlopCounterMode(display=False)
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH), counter:
            model(**text_batch(row)).loss.backward()
        return counter.get_total_flops()

    model = vlmpack.use_packed_attention(text_model("Llama"))
    assert flops(10, 70, 20) == flops(10) + flops(70) + flops(20) < flops(100)


def test_a_long_causal_sample_needs_no_square_either():
    model = vlmpack.use_packed_attention(text_model("Llama"))
    with Allocations() as allocations:
        model(**text_batch([1000, 24]))
    assert allocations.largest <= 1024 * 32


@pytest.mark.parametrize("name", ["text", "idefics3", "qwen2.5-vl", "gemma3"])
def test_padded_batches_and_generate_are_unchanged(name):
    dense, packed = kits.model(name), vlmpack.use_packed_attention(kits.model(name))
    pictures = [] if name == "text" else [image(40, 30)]
    lone = chats.processed(kits.processor(name), ask(*pictures, "What is it?"))
    ids = kits.data(name).sample(1)["input_ids"].repeat(2, 1)
    padded = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    padded["attention_mask"][0, :5] = 0
    how = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    for arguments, cache in [(lone, None), (padded, None), (padded, "static")]:
        assert torch.equal(packed(**arguments).logits, dense(**arguments).logits)
        found, expected = (
            model.generate(**arguments, **how, cache_implementation=cache).logits
            for model in (packed, dense)
        )
        torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("name", ["text", "qwen3-vl"])
def test_a_saved_model_has_no_trace_of_it(name, tmp_path):
    model = vlmpack.use_packed_attention(kits.model(name))
    model.save_pretrained(tmp_path)
    assert "vlmpack" not in "".join(path.read_text() for path in tmp_path.glob("*.json"))
    loaded = type(model).from_pretrained(tmp_path)
    assert loaded.config.get_text_config()._attn_implementation == "sdpa"
    torch.testing.assert_close(*(each(**kits.batch(name)).logits for each in (loaded, model)))


def test_an_unpickled_model_brings_its_attention_along(monkeypatch):
    model, batch = vlmpack.use_packed_attention(text_model("Llama")), text_batch([9, 4])
    expected, pickled = model(**batch).logits, pickle.dumps(model)
    # As in a new process, which would take seconds to start.
    for interface in (tf.AttentionInterface, tf.AttentionMaskInterface):
        monkeypatch.delitem(interface._global_mapping, "vlmpack_sdpa")
    for name in ("hooks", "functions"):
        monkeypatch.delitem(sys.modules, f"vlmpack.models.attention.{name}")
        monkeypatch.delattr(sys.modules["vlmpack.models.attention"], name)
    assert pickle.loads(pickled)(**batch).logits.equal(expected)


def test_the_vision_tower_keeps_its_attention():
    model = kits.model("llava")
    model.set_attn_implementation("eager")
    config = vlmpack.use_packed_attention(model).config
    assert config.text_config._attn_implementation == "vlmpack_sdpa"
    assert config.vision_config._attn_implementation == "eager"


def test_it_works_under_autocast():
    dense, packed = (text_model("Mistral", sliding_window=5, num_hidden_layers=1) for _ in range(2))
    vlmpack.use_packed_attention(packed)
    batch = text_batch([9, 4, 11])
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(packed(**batch).loss, dense(**batch).loss, atol=0.05, rtol=0)
