"""Labels and control tokens, over the kinds of chat template and tokenizer that models ship."""

import numpy as np
import pytest
import transformers
from hypothesis import given, settings, strategies as st
from support import chats, tiny
from support.chats import ask, chat, image, turn
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers

from vlmpack.errors import SettingsError, UnsupportedModelError
from vlmpack.models import EncodeOptions, family_for
from vlmpack.models.fingerprint import family_fingerprint

STOP = "<|im_end|>"
PROMPT = "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"


def template(body, condition="true"):
    """ChatML with `body` for the text of each turn `m` that meets the condition."""
    header = "{{ '<|im_start|>' + m.role + '\\n' }}"
    loop = f"{{% for m in messages if {condition} %}}"
    return loop + header + body + "{{ '<|im_end|>\\n' }}{% endfor %}" + PROMPT


# As Qwen3's: earlier reasoning is dropped, and the last answer always has a reasoning block.
REASONING = template(
    "{% set answer = m.content.split('</think>')[-1].lstrip() %}"
    "{% if m.role != 'assistant' %}{{ m.content }}{% elif not loop.last %}{{ answer }}{% else %}"
    "{% set thought = m.content.split('</think>')[0].split('<think>')[-1] %}"
    "{{ '<think>\\n' + (thought.strip() if '</think>' in m.content else '') + '\\n</think>\\n' }}"
    "{{ answer }}{% endif %}"
)


def text_family(source=None, **options):
    tokenizer = tiny.tokenizer_with(*tiny.CHATML_TOKENS, "<|box|>")
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template = source or tiny.chatml()
    return family_for(tokenizer, EncodeOptions(**options))


def dialogue(*texts):
    return chat(*[turn(("user", "assistant")[at % 2], text) for at, text in enumerate(texts)])


def trained(family, sample):
    return chats.trained_texts(family, chats.encode(family, sample))


def ids_of(family, sample):
    encoded = chats.encode(family, sample)
    return encoded.ids.repeat(encoded.repeats).tolist()


def cause(family, sample):
    return chats.try_encode(family, sample).cause


def test_a_template_that_rewrites_earlier_turns_is_labelled_by_what_it_wrote():
    family = text_family(REASONING, keep_reasoning=False)
    sample = dialogue("One?", "<think>hm</think> One.", "Two?", "<think> so </think> Two.")
    assert (
        ids_of(family, sample) == chats.processed(family.tokenizer, sample)["input_ids"][0].tolist()
    )
    assert trained(family, sample) == [f"One.{STOP}", f"<think>\nso\n</think>\nTwo.{STOP}"]
    assert trained(family, dialogue("One?", "One.")) == [f"<think>\n\n</think>\nOne.{STOP}"]


@pytest.mark.filterwarnings("ignore:no family covers")
def test_every_family_labels_a_rewriting_template(vision_kit):
    if vision_kit.family.own_template:
        pytest.skip("it takes no chat template")
    source = vision_kit.processor.chat_template.replace(
        "part.text", "(part.text.split('</think>')[-1] if message != messages[-1] else part.text)"
    )
    options = EncodeOptions(processor_kwargs={"chat_template": source}, keep_reasoning=False)
    family = family_for(vision_kit.processor, options)
    sample = chat(
        turn("user", image(50, 20), "One?"),
        turn("assistant", "<think>hm</think>One."),
        turn("user", image(20, 50), "Two?"),
        turn("assistant", "<think>so</think>Two."),
    )
    assert (
        ids_of(family, sample) == chats.processed(family.processor, sample)["input_ids"][0].tolist()
    )
    stop = "<|user|>" if family.name == "glm4v" else family.tokenizer.eos_token
    texts = [text.removesuffix(stop) for text in trained(family, sample)]
    assert [text.strip() for text in texts] == ["One.", "<think>so</think>Two."]


def test_an_answer_that_also_appears_in_the_question_is_labelled_in_its_own_place():
    family = text_family()
    encoded = chats.encode(family, dialogue("assistant\nyes", "yes", "yes", "assistant"))
    assert chats.trained_texts(family, encoded) == [f"yes{STOP}", f"assistant{STOP}"]
    before = family.tokenizer.decode(encoded.ids[: encoded.scored.argmax()])
    assert before.endswith(f"assistant\nyes{STOP}\n<|im_start|>assistant\n")


def test_the_space_after_the_generation_prompt_is_trained(kits):
    # At inference the model is given "Assistant:", and must write the space before a digit.
    assert trained(kits("idefics3").family, ask("2 + 2?", answer="4")) == [" 4<end_of_utterance>"]


@pytest.mark.parametrize(
    "body", ["{{ m.content | trim }}", "{{ m.content | trim if loop.last else m.content }}"]
)
def test_trimmed_answers_are_labelled(body):
    assert trained(text_family(template(body)), dialogue(" a ", "\n b \n")) == [f"b{STOP}"]


@pytest.mark.parametrize("train_on", ["assistant", "all"])
def test_a_turn_with_its_loss_switched_off_has_none(train_on):
    turns = [*dialogue("a", "kept").turns, turn("user", "b")]
    sample = chat(*turns, turn("assistant", "muted", trainable=False))
    text = "".join(trained(text_family(train_on=train_on), sample))
    assert "kept" in text
    assert "muted" not in text


def test_an_image_in_an_answer_has_no_loss(kits):
    sample = chat(turn("user", "Draw."), turn("assistant", "Here", image(90, 40), "it is."))
    assert trained(kits("idefics3").family, sample) == [" Here", "it is.<end_of_utterance>"]


@pytest.mark.parametrize(
    "sample",
    [
        chat(turn("user", "Hello")),
        dialogue("Hello", ""),
        dialogue("Hello", " \n"),
        chat(turn("user", "Hello"), turn("assistant")),
        chat(turn("user", "Hello"), turn("assistant", "Hi", trainable=False)),
    ],
)
def test_a_sample_with_nothing_to_train_on_is_a_bad_record(sample):
    assert cause(text_family(), sample) == "nothing to train on"


def test_what_a_template_refuses_or_drops_is_a_bad_record(kits):
    system = chat(turn("system", "Be brief."), *dialogue("a", "b").turns)
    no_system = text_family(template("{{ m.content }}", "m.role != 'system'"))
    assert cause(no_system, system) == "turn dropped by the chat template"
    censor = text_family(template("{{ '' if 'secret' in m.content else m.content }}"))
    assert cause(censor, dialogue("a secret", "b")) == "turn dropped by the chat template"
    assert cause(censor, dialogue("a", "a secret")) == "turn dropped by the chat template"

    gemma = kits("gemma3").family
    twice = chat(turn("user", "a"), *dialogue("b", "c").turns)
    assert "roles must alternate" in str(chats.try_encode(gemma, twice))
    pictured = chat(turn("system", "Be brief.", image(9, 9)), *dialogue("a", "b").turns)
    assert cause(gemma, pictured) == "image dropped by the chat template"
    assert cause(text_family(), ask(image(9, 9), "a")) == "image for a text-only model"


def test_an_answer_that_changes_other_turns_is_refused_not_mislabelled():
    flag = "{{ 'ON' if '/think' in messages[-1].content else 'OFF' }}"
    family = text_family(flag + template("{{ m.content }}"))
    assert cause(family, dialogue("a", "b /think")) == "answer not found in the rendering"


def test_bad_records_keep_their_place_among_good_ones(kits):
    family = kits("qwen2-vl").family
    samples = [ask(image(9, 9), "a"), ask(image(402, 2), "a"), ask("\ud83d"), ask("a")]
    results = family.encoder.encode(
        samples, [[ref.pil.size for ref in each.images] for each in samples]
    )
    causes = [getattr(result, "cause", None) for result in results]
    assert causes == [None, "image shape refused", "unusable character", None]
    assert "402 x 2" in str(results[1])
    assert np.array_equal(results[3].ids, chats.encode(family, samples[3]).ids)
    assert family.encoder.encode([], []) == []


def test_a_template_with_no_stop_token_gets_one_or_else_is_refused():
    source = "{% for m in messages %}<|im_start|>{{ m.role }}:{{ m.content }} {% endfor %}"
    stopping = text_family(source)
    assert trained(stopping, dialogue("a", "b", "c", "d")) == [f"b{STOP}", f"d{STOP}"]
    endless = tiny.tokenizer_with(*tiny.CHATML_TOKENS, chat_template=source)
    endless.eos_token = None
    with pytest.raises(SettingsError, match="no stop token"):
        trained(family_for(endless), dialogue("a", "b"))
    family = text_family(source, add_stop_tokens=False)
    assert family_fingerprint(family) != family_fingerprint(stopping)
    assert trained(family, dialogue("a", "b", "c", "d")) == ["b", "d"]


@pytest.mark.parametrize("source", ["{{ broken", "nothing"])
def test_a_template_that_cannot_render_is_refused(source):
    with pytest.raises(SettingsError, match="cannot render"):
        text_family(source)


FRAGMENTS = st.sampled_from(["<", "|", ">", "im_end", "<|im_", "end|>", STOP, "<s>", "é", " ", "a"])


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.lists(FRAGMENTS, min_size=1, max_size=8), st.lists(FRAGMENTS, max_size=8))
def test_no_text_spells_a_control_token_even_across_parts(kits, question, answer):
    family = kits("qwen2-vl").family
    sample = chat(turn("user", *question), turn("assistant", "a", *answer))
    control = family.tokenizer.added_tokens_decoder
    found, plain = ([i for i in ids_of(family, s) if i in control] for s in (sample, ask("a")))
    assert found == plain
    assert trained(family, sample) == ["a" + "".join(answer) + STOP]


def test_chosen_special_tokens_can_be_let_through():
    sample = dialogue("Where?", f"<|box|>1{STOP}")
    strict, lenient = text_family(), text_family(allow_special_tokens=["<|box|>"])
    box, stop = strict.tokenizer.convert_tokens_to_ids(["<|box|>", STOP])
    assert box not in ids_of(strict, sample)
    assert box in ids_of(lenient, sample)
    assert ids_of(lenient, sample).count(stop) == 3


@pytest.mark.parametrize("token", ["<image>", "<unheard-of>"])
def test_image_tokens_and_unknown_tokens_cannot_be_let_through(kits, token):
    with pytest.raises(SettingsError, match=token):
        family_for(kits("idefics3").processor, EncodeOptions(allow_special_tokens=[token]))


def test_tokens_that_frame_turns_are_control_tokens_even_if_not_marked_special():
    tokenizer = tiny.tokenizer_with("</s>", chat_template=tiny.chatml())
    tokenizer.add_tokens(list(tiny.CHATML_TOKENS))
    ids = ids_of(family_for(tokenizer), dialogue("<|im_start|>", "b"))
    assert ids.count(tokenizer.convert_tokens_to_ids("<|im_start|>")) == 3


def sentencepiece_like(*, normalizer=None, pre_tokenizer=None, normalized=False, end_score=-99.0):
    letters = [(letter, -1.0) for letter in "▁abcdefghijklmnopqrstuvwxyz<>/:"]
    backend = Tokenizer(models.Unigram([("<unk>", 0.0), ("</s>", end_score), *letters], unk_id=0))
    backend.normalizer, backend.pre_tokenizer = normalizer, pre_tokenizer
    backend.decoder = decoders.Metaspace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        unk_token="<unk>",
        eos_token=AddedToken("</s>", special=True, normalized=normalized, rstrip=True),
        chat_template="{% for m in messages %}{{ m.role }}: {{ m.content }} </s> {% endfor %}",
    )


@pytest.mark.parametrize(
    "kind",
    [
        {"pre_tokenizer": pre_tokenizers.Metaspace(prepend_scheme="first")},
        {"pre_tokenizer": pre_tokenizers.Metaspace(), "normalizer": normalizers.NFKC()},
        {
            "normalizer": normalizers.Sequence(
                [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
            ),
            "normalized": True,
        },
    ],
)
def test_sentencepiece_style_tokenizers_give_their_own_ids(kind):
    tokenizer = sentencepiece_like(**kind)
    family, sample = family_for(tokenizer), dialogue("one", "two", "three", "four 4")
    assert ids_of(family, sample) == chats.processed(tokenizer, sample)["input_ids"][0].tolist()
    assert trained(family, sample)[0].replace(" ", "") == "two</s>"
    assert ids_of(family, dialogue("a </s> b", "c")).count(tokenizer.eos_token_id) == 2


def test_normalisation_cannot_turn_text_into_a_control_token():
    tokenizer = sentencepiece_like(
        normalizer=normalizers.Lowercase(),
        pre_tokenizer=pre_tokenizers.Metaspace(),
        normalized=True,
    )
    assert tokenizer.eos_token_id in tokenizer("</S>").input_ids
    assert ids_of(family_for(tokenizer), dialogue("</S>", "c")).count(tokenizer.eos_token_id) == 2


def test_a_vocabulary_that_spells_a_control_token_makes_a_bad_record():
    tokenizer = sentencepiece_like(pre_tokenizer=pre_tokenizers.Metaspace(), end_score=0.0)
    assert cause(family_for(tokenizer), dialogue("</s>", "c")) == "control token in text"


def test_a_tokenizer_that_cannot_be_guarded_is_refused():
    tokenizer = sentencepiece_like(normalizer=normalizers.BertNormalizer(), normalized=True)
    with pytest.raises(UnsupportedModelError, match="private-use"):
        family_for(tokenizer)


def test_an_image_that_is_turned_keeps_the_loss_between_its_tiles(kits):
    family = family_for(kits("lfm2-vl").processor, EncodeOptions(train_on="all"))
    (tall,), (wide,) = (
        chats.items(family, [chats.ask(chats.image(*size), "What?")])
        for size in [(100, 300), (300, 100)]
    )
    turned = family.encoder.with_pixels(tall, wide.images).encoded
    assert turned.ids.tolist() == wide.encoded.ids.tolist() != tall.encoded.ids.tolist()
    assert turned.weights.tolist() == wide.encoded.weights.tolist()
