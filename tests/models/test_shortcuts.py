"""Encoding skips the template and the tokenizer's offsets only where that changes nothing."""

import random

import pytest
import transformers as tf
from support import tiny
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers.utils.chat_template_utils import render_jinja_template

from vlmpack.models.encoding.chat_template import ChatTemplate
from vlmpack.models.encoding.control_tokens import GuardedTokenizer
from vlmpack.sample import Turn

TEXTS = ["Red.", " padded \n", "", "it's <think>long</think> enough to differ", "é\\n"]


@pytest.mark.parametrize(
    ("body", "is_copied"),
    [
        ("{{ p.text }}", True),
        ("{% generation %}{{ '[' + p['text'] ~ ']' }}{% endgeneration %}", True),
        ("{% set t = p.text if 'text' in p else '' %}{{ t | trim }}", True),
        ("{{ p.text }}{{ m }}", False),
        ("{{ p.text }}{% if p.text %}!{% endif %}", False),
        ("{{ p.text }}{{ '!' if '<think>' in p.text }}", False),
        ("{{ p.text }}{{ (p.text ~ '') | length }}", False),
        ("{{ p.text }}{{ m.content | selectattr('text') | list | length }}", False),
        ("{% set t %}{{ p.text }}{% endset %}{{ t }}{{ t | length }}", False),
        ("{% set n = namespace(t='') %}{% set n.t = p.text %}{{ n.t }}{{ n.t | length }}", False),
        ("{{ p.text }}{% set key = 'text' %}{{ p[key] | length }}", False),
        ("{{ p.text }}{{ p.get('text') | length }}", False),
        ("{{ p.text }}{% for c in p.text %}.{% endfor %}", False),
        ("{{ p.text.split('</think>')[-1] }}", False),
    ],
)
def test_a_rendering_equals_transformers_own(monkeypatch, body, is_copied):
    source = (
        "{% for m in messages %}{{ m.role }}:{% for p in m.content %}"
        f"{body}"
        "{% endfor %}<end>{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
    )
    how = {"takes_parts": True, "add_stop_tokens": False}  # some write no stop token after the text
    template = ChatTemplate(source, variables={}, added_tokens=["<end>"], placeholders={}, **how)

    def turns(text):
        return [Turn(role="user", parts=("Well?",)), Turn(role="assistant", parts=(text,))]

    for text in TEXTS:
        chat = [
            {"role": t.role, "content": [{"type": "text", "text": t.text}]} for t in turns(text)
        ]
        (expected,), _ = render_jinja_template([chat], chat_template=source)
        assert template.render(turns(text)).text == expected
    calls, apply = [], template._apply
    monkeypatch.setattr(template, "_apply", lambda *a: calls.append(1) or apply(*a))
    template.render(turns("Green."))
    assert (not calls) == is_copied


@pytest.mark.parametrize("normalizer", [None, normalizers.NFC(), normalizers.NFKC()])
def test_spans_get_the_tokens_that_the_tokenizers_offsets_give(normalizer):
    backend = Tokenizer.from_str(tiny.tokenizer_with("<end>").backend_tokenizer.to_str())
    if normalizer:
        backend.normalizer = normalizer
    backend.add_tokens(["ñu"])
    guarded = GuardedTokenizer(tf.PreTrainedTokenizerFast(tokenizer_object=backend), ["<end>"], [])
    generator = random.Random(0)
    words = ["red", " green", "<end>", "\n ", "猫", "🙂", "e\u0301", "é", "ﬁ", "ñu", "12"]
    texts = ["".join(generator.choices(words, k=8)) for _ in range(100)]
    respelled = list(map(guarded.respell, texts))
    for text, own, encoding in zip(texts, respelled, guarded.tokenize(respelled), strict=True):
        spans = [tuple(sorted(generator.choices(range(len(text) + 1), k=2))) for _ in range(5)]
        ids, ranges = guarded.located(own, encoding, spans)
        expected = backend.encode(text)
        assert ids.tolist() == expected.ids
        for (start, end), (first, last) in zip(spans, ranges, strict=True):
            touching = [at for at, (a, b) in enumerate(expected.offsets) if b > start and a < end]
            assert list(range(first, last)) == touching


@pytest.mark.parametrize("kind", ["gpt2", "qwen", "unsplit", "phrase"])
def test_words_are_tokenised_apart_only_where_the_ids_stay_the_same(kind):
    generator = random.Random(0)
    words = ["it", "'s", " ", " ", "  ", "\n", "\t", "\u00a0", "!", "12", "猫", "\u0301", "<end>"]
    texts = ["".join(generator.choices(words, k=generator.randrange(12))) for _ in range(600)]
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    # Trained unsplit, so that it has merges across every boundary.
    backend.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=400, show_progress=False))
    if kind == "qwen":
        qwen = tf.Qwen2Tokenizer().backend_tokenizer
        backend.normalizer, backend.pre_tokenizer = qwen.normalizer, qwen.pre_tokenizer
    elif kind != "unsplit":
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.add_tokens(["<end>", "it 12" if kind == "phrase" else "  "])
    guarded = GuardedTokenizer(tf.PreTrainedTokenizerFast(tokenizer_object=backend), ["<end>"], [])
    assert (guarded._words is not None) == (kind in ("gpt2", "qwen"))
    for batch in (texts[:300], texts[300:]):
        found = guarded.tokenize(list(map(guarded.respell, batch)))
        assert [guarded.ids(each).tolist() for each in found] == [
            backend.encode(t).ids for t in batch
        ]
