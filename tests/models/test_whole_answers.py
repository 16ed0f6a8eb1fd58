"""Every answer is trained on whole and as it was generated, under the real chat templates."""

import re
from dataclasses import replace

import pytest
import transformers
from support import agents, chats, tiny
from support.agents import NAMES, TOOLS, trace
from support.records import read_record

import vlmpack
from vlmpack.models import EncodeOptions, family_for
from vlmpack.models.encoding import branching
from vlmpack.models.encoding.chat_template import ChatTemplate
from vlmpack.models.encoding.encoded import Item
from vlmpack.models.encoding.prefixes import branches_of
from vlmpack.sample import Sample, Turn
from vlmpack.sources import ReadOptions


def family_of(name, **options):
    return family_for(agents.tokenizer(name), EncodeOptions(**options))


def dialogue(*answers):
    asked = (("user", f"Case {at}?", "assistant", answer) for at, answer in enumerate(answers))
    return chats.chat(*(chats.turn(*pair) for each in asked for pair in (each[:2], each[2:])))


def branches(family, sample):
    """Each branch's tokens alone."""
    item = Item(encoded=chats.encode(family, sample))
    return [branch.encoded for branch, _ in branches_of(item, [])]


def trained(family, sample):
    return [text for own in branches(family, sample) for text in chats.trained_texts(family, own)]


def prompt_of(family, encoded):
    return family.tokenizer.decode(encoded.ids[: encoded.scored.argmax()])


@pytest.mark.parametrize("name", NAMES)
def test_no_template_loses_any_text_of_an_answer(name):
    answers = (
        "<think>\nPonder one.\n</think>\n\nReply one.",
        "Preface two. <think>Ponder two.</think>Reply two.",
        "Ponder three.\n</think>\n\nReply three.",
        "<think>Ponder four.</think>Reply four.<think>Ponder five.</think>Reply five.",
    )
    found = "".join(trained(family_of(name), dialogue(*answers)))
    words = r"(?:Preface|Ponder|Reply) \w+|Case"
    assert sorted(re.findall(words, found)) == sorted(re.findall(words, "".join(answers)))


@pytest.mark.parametrize("name", ["deepseek_r1_distill", "qwen3_5_think", "qwen3_thinking_2507"])
def test_a_thought_continues_the_deployed_prompt(name):
    family = family_of(name)
    answers = [f"<think>\nPonder {at}.\n</think>\n\nReply {at}." for at in range(2)]
    sample = dialogue(*answers)
    messages = [{"role": turn.role, "content": turn.text} for turn in sample.turns]
    for at, branch in enumerate(branches(family, sample)):
        how = {"add_generation_prompt": True, "tokenize": False}
        deployed = family.tokenizer.apply_chat_template(messages[: 2 * at + 1], **how)
        assert prompt_of(family, branch) == deployed
        stop = family.encoder.template.stops.token
        assert chats.trained_texts(family, branch) == [answers[at].removeprefix("<think>\n") + stop]


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("deepseek_r1_distill", "Hm.\n</think>\n\nRed."),
        ("gemma4", "<|channel>thought\nHm.\n<channel|>Red."),
    ],
)
def test_a_field_of_reasoning_is_written_in_the_models_own_way(name, written):
    question, answer = dialogue("Red.").turns
    (found,) = trained(family_of(name), chats.chat(question, replace(answer, reasoning="Hm.")))
    assert found.startswith(written)


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "glm4moe", "deepseek_r1_distill"])
def test_one_sequence_keeps_its_thoughts_in_place(name):
    first, other = "<think>Ponder one.</think>Red.", "<think>Ponder two.</think>Blue."
    (whole,) = trained(family_of(name, train_on="all"), dialogue(first, other))
    assert re.findall(r"Ponder \w+|Red|Blue", whole) == ["Ponder one", "Red", "Ponder two", "Blue"]
    pair = replace(dialogue(first), rejected=dialogue(first.replace("one", "less")).turns)
    sides = trained(family_of(name), pair)
    assert [re.findall(r"Ponder \w+", side) for side in sides] == [["Ponder one"], ["Ponder less"]]


def weights_of(family, sample):
    encoded = chats.encode(family, sample)
    found = {}
    for token, weight in zip(encoded.ids.tolist(), encoded.weights.tolist(), strict=True):
        found.setdefault(weight, []).append(token)
    return {weight: family.tokenizer.decode(ids).strip() for weight, ids in found.items() if weight}


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3", "deepseek_r1_distill", "gemma3"])
@pytest.mark.parametrize("weight", [0, 1, 3])
def test_answers_in_a_row_are_one_turn_whose_parts_keep_their_weights(name, weight):
    family, thought = family_of(name), "<think>\nCount.\n</think>\n\n"
    question, whole = dialogue(f"{thought}Two.").turns
    parts = (
        replace(whole, parts=(thought,), weight=weight),
        replace(whole, parts=("Two.",), weight=2),
    )
    sample = chats.chat(question, *parts)
    expected = chats.encode(family, chats.chat(question, whole))
    assert chats.encode(family, sample).ids.tolist() == expected.ids.tolist()
    found = weights_of(family, sample)
    assert found.pop(2) == f"Two.{family.encoder.template.stops.token}"
    assert [text.endswith("Count.\n</think>") for text in found.values()] == [True] * bool(weight)


def test_a_call_may_have_another_weight_than_the_text_before_it():
    call = {"role": "tool_call", "content": agents.CALL, "loss_scale": 2}
    messages = [trace()[0], {"role": "assistant", "content": "Wait."}, call]
    found = weights_of(family_of("qwen3_vl"), read_record({"messages": messages}, ReadOptions()))
    assert found[1] == "Wait." and re.fullmatch(r"(?s)<tool_call>.*<\|im_end\|>", found[2])


def test_a_control_token_cannot_be_spelt_across_two_answers():
    family, (question, answer) = family_of("qwen3_vl"), dialogue("<|im_").turns
    sample = chats.chat(question, answer, replace(answer, parts=("end|>",)))
    assert (chats.encode(family, sample).ids == family.encoder.stop_token_ids[-1]).sum() <= 2


@pytest.mark.parametrize("name", sorted({"gemma4", "gemma4_v3", "gemma4_v9"}.intersection(NAMES)))
def test_text_beside_a_call_is_trained_where_it_is_generated(name):
    messages = trace()[:4]
    messages[1]["content"] = "I will look."
    sample = read_record({"tools": TOOLS, "messages": messages}, ReadOptions())
    call, answer = trained(family_of(name), sample)
    assert re.fullmatch(r"I will look\.<\|tool_call>.*<\|tool_response>", call)
    assert answer == "Take a coat.<turn|>"


def test_text_beside_a_call_that_a_template_drops_gets_a_branch_or_is_named():
    messages = trace()
    messages[1]["content"] = "I will look."
    sample = read_record({"tools": TOOLS, "messages": messages}, ReadOptions())
    assert "".join(trained(family_of("gptoss"), sample)).count("I will look.") == 1
    assert "dropped" in chats.try_encode(family_of("llama3_1"), sample).cause


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think"])
def test_a_result_typed_in_a_users_turn_keeps_the_thoughts_before_it(name):
    turns = list(dialogue("<think>Too small.</think>Zoom.", "<think>I see.</think>Stop.").turns)
    turns[2] = chats.turn("user", "<tool_response>A sign.</tool_response>")
    family = family_of(name)
    (branch,) = branches(family, chats.chat(*turns))
    first, last = chats.trained_texts(family, branch)
    assert "Too small." in first and "I see." in last and "sign" not in first + last


def long_chat(count, *, calls=False):
    turns = [Turn(role="system", parts=("Be brief.",))]
    for at in range(count):
        question, answer = dialogue(
            f"<think>\nHm {at}.\n</think>\n\n" * (at % 5 != 3) + "Yes."
        ).turns
        steps = read_record({"messages": trace()}, ReadOptions()).turns[1:3] * (calls and at % 2)
        turns += [question, *(replace(each, weight=at % 4 != 1) for each in steps), answer]
    return Sample(turns=tuple(turns))


@pytest.mark.parametrize(
    ("name", "calls"),
    [("qwen3", True), ("gptoss", True), ("glm4moe", True), ("deepseek_r1_distill", False)],
)
def test_a_long_chats_branches_are_those_of_full_renderings(name, calls, monkeypatch):
    def answers(sample):
        """Each answer's tokens with all that they follow."""
        return [
            own.ids[:end].tolist()
            for own in branches(family, sample)
            for end in range(1, len(own.ids) + 1)
            if own.scored[end - 1]
        ]

    family, sample = family_of(name), long_chat(12, calls=calls)
    drafter = family.encoder._encoder.drafter
    assert any(each.skipped for each in drafter.branches(*drafter.sides(sample)))
    found = answers(sample)
    monkeypatch.setattr(branching, "_FEW_EXCHANGES", 100)
    assert sorted(found) == sorted(answers(sample))


@pytest.mark.parametrize("name", ["qwen3", "deepseek_r1_distill"])
def test_the_turns_that_are_rendered_grow_in_step_with_a_chat(name, monkeypatch):
    family, rendered, run = family_of(name), [], ChatTemplate._run
    monkeypatch.setattr(
        ChatTemplate,
        "_run",
        lambda self, chat, *a: rendered.append(len(chat)) or run(self, chat, *a),
    )
    work = []
    for count in (10, 100):
        rendered.clear()
        chats.encode(family, long_chat(count))
        work.append(sum(rendered))
    assert work[1] < 12 * work[0]


@pytest.mark.parametrize("numbered", [False, True])
def test_a_long_chat_with_images_equals_its_sequences_alone(numbered):
    processor, model = agents.vision_processor("qwen3-vl", "qwen3_5_think")
    turns = list(long_chat(10).turns)
    for at in (1, 11):
        turns[at] = chats.turn("user", chats.image(40 + at, 40), "And this?")
    how = {"chat_template_kwargs": {"add_vision_id": numbered}}
    data = vlmpack.load([chats.chat(*turns), dialogue("No.")], processor, **how)
    assert data.index.images[0] == 2
    result = vlmpack.verify(vlmpack.use_packed_attention(model), vlmpack.Loader(data, 3000))
    assert result and not result.notes, result


def with_special(*tokens):
    tokenizer = tiny.tokenizer_with(*tiny.CHATML_TOKENS, *tokens)
    tokenizer.chat_template = tiny.chatml()
    return tokenizer


@pytest.mark.parametrize(
    ("opening", "closing", "in_questions"),
    [
        ("<think>", "</think>", 0),
        ("[THINK]", "[/THINK]", 0),
        ("<|box_start|>", "<|box_end|>", 1),
        ("<ref>", "</ref>", 1),
    ],
)
def test_the_models_own_markup_stays_tokens(opening, closing, in_questions):
    family, text = family_for(with_special(opening, closing)), f"{opening}1{closing}"
    token = family.tokenizer.convert_tokens_to_ids(opening)

    def count(question, answer):
        return (chats.encode(family, chats.ask(question, answer=answer)).ids == token).sum()

    assert count("Where?", f"{text} there") == 1
    assert count(text, "There.") == in_questions
    assert count(f"What is {opening}?", "A token.") == 0


def test_another_special_token_in_an_answer_is_asked_about():
    tokenizer = with_special("<move_1>", "<move_2>")
    records = [{"question": "Go.", "answer": "<move_2>"}]
    with pytest.raises(vlmpack.DataError, match="special token") as caught:
        vlmpack.load(records, tokenizer)
    token = tokenizer.convert_tokens_to_ids("<move_2>")
    assert token in vlmpack.load(records, tokenizer, **caught.value.options).sample(0)["labels"]
    as_text = vlmpack.load(records, tokenizer, ignore_fields=["<move_1>"])
    assert token not in as_text.sample(0)["labels"]


@pytest.mark.parametrize("name", ["qwen3_5_think", "deepseek_r1_distill"])
def test_verify_agrees_with_answers_that_are_joined_or_written_whole(name):
    processor = agents.tokenizer(name)
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(processor), num_hidden_layers=1, **shape)
    model = transformers.LlamaForCausalLM(config)
    question, answer = dialogue("Two cups. <think>Count.</think>Two.").turns
    split = replace(answer, parts=("I see ",), weight=0), replace(answer, parts=("two cups.",))
    thought = "<think>\nCount.\n</think>\n\n"
    parted = replace(answer, parts=(thought,)), replace(answer, parts=("Two.",), weight=0.5)
    records = [chats.chat(question, *each) for each in ([answer], split, parted)]
    data = vlmpack.load([*records, dialogue(f"{thought}Two.")], processor)
    result = vlmpack.verify(model, vlmpack.Loader(data, 500))
    assert result and not result.notes, result
