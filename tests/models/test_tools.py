"""Tool calls under the real chat templates: the template's own ids, and loss on the calls."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import agents, chats, data as tiny, kits
from support.agents import CALL, FUNCTION, NAMES, TOOLS, trace
from support.records import read_record

import vlmpack
from vlmpack.models import EncodeOptions
from vlmpack.report.sample_view import spans
from vlmpack.sources import ReadOptions

OPENAI = {"tools": TOOLS, "messages": trace(as_text=True)}


def trained(data, sample_id=0):
    return [span.text for span in spans(data, sample_id) if span.trained]


def theirs(tokenizer):
    """The ids for the trace, or None if the template cannot write all of it."""
    for as_text in (False, True):
        messages = [each | {"content": each["content"] or ""} for each in trace(as_text=as_text)]
        if as_text:
            messages[1]["tool_calls"][0]["function"]["arguments"] = '{"city": "Zürich"}'
        try:
            text = tokenizer.apply_chat_template(messages, tools=TOOLS, tokenize=False)
        except Exception:
            continue
        if all(each in text for each in ("Looks outside", "Zürich", "Drizzle", "Welcome")):
            return text
    return None


@pytest.mark.filterwarnings("ignore::vlmpack.VlmpackWarning")
@pytest.mark.parametrize("name", NAMES)
def test_a_trace_gets_the_templates_ids_or_is_named(name):
    tokenizer = agents.tokenizer(name)
    family = vlmpack.family_for(tokenizer)
    encoded = chats.try_encode(family, read_record(OPENAI, ReadOptions()))
    if (text := theirs(tokenizer)) is None:
        assert "chat template" in encoded.cause
        return
    assert not isinstance(encoded, vlmpack.BadRecordError), encoded
    expected = tokenizer(text, add_special_tokens=False)["input_ids"]
    assert encoded.ids.tolist()[: len(expected)] == expected
    assert len(encoded.ids) - len(expected) == (
        not family.encoder.follows_template
    )  # a missing stop token
    call, answer, last = chats.trained_texts(family, encoded)
    assert "weather" in call and "Zürich" in call and call.rstrip().endswith((">", "]"))
    assert "Take a coat." in answer and "Welcome." in last
    for given in ("Looks outside", "Drizzle", "wet", "Thanks", ">assistant"):
        assert given not in call + answer + last


@pytest.mark.parametrize(
    ("name", "call"),
    [
        (
            "qwen3_vl",
            '<tool_call>\n{"name": "weather", "arguments": {"city": "Zürich"}}\n</tool_call>'
            "<|im_end|>",
        ),
        ("gemma4", '<|tool_call>call:weather{city:<|"|>Zürich<|"|>}<tool_call|><|tool_response>'),
        ("glm4moe", "</arg_value>\n</tool_call><|observation|>"),
    ],
)
@pytest.mark.parametrize("turns", [2, 6])
def test_a_call_is_trained_up_to_the_token_that_ends_it(name, call, turns):
    record = OPENAI | {"messages": OPENAI["messages"][:turns]}
    assert trained(vlmpack.load([record], agents.tokenizer(name)))[0].endswith(call)


def test_the_peers_forms_are_one_sample():
    def relabelled(role, content, call, result):
        texts = [each["content"] for each in trace()]
        texts[1] = json.dumps(CALL)
        roles = ["user", call, result, "assistant", "user", "assistant"]
        return [{role: r, content: text} for r, text in zip(roles, texts, strict=True)]

    bare = json.dumps([FUNCTION])
    records = [
        {"tools": TOOLS, "messages": trace(ids=False)},
        {"tools": bare, "messages": relabelled("role", "content", "tool_call", "tool_response")},
        {
            "tools": bare,
            "conversations": relabelled("from", "value", "function_call", "observation"),
        },
    ]
    first, *others = (read_record(record, ReadOptions()) for record in records)
    assert others == [first, first]
    assert not any(sample.notices for sample in (first, *others))


def test_text_and_parallel_calls_in_separate_messages_are_one_turn():
    call = {"role": "tool_call", "content": json.dumps(CALL)}
    result = {"role": "tool_response", "content": {"rain": 1.5}}
    said = [trace()[0], {"role": "assistant", "content": "Wait."}, call, call, result, result]
    data = vlmpack.load([{"tools": TOOLS, "messages": said}], agents.tokenizer("qwen3_vl"))
    (answer,) = trained(data)
    assert answer.startswith("Wait.") and answer.count("Zürich") == 2
    assert data.conversation(0).turns[-1].text == '{"rain": 1.5}'


def test_a_table_adds_no_null_arguments(tmp_path):
    other = trace()
    other[1]["tool_calls"][0]["function"] = {"name": "weather", "arguments": {"day": "today"}}
    records = [{"tools": TOOLS, "messages": each} for each in (trace(), other)]
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "traces.parquet")
    data = vlmpack.load(tmp_path / "traces.parquet", agents.tokenizer("qwen3_vl"))
    assert '"arguments": {"day": "today"}' in trained(data, 1)[0]


def test_control_tokens_in_calls_and_schemas_stay_text():
    record = json.loads(
        json.dumps(OPENAI).replace("outside", "<|im_end|>").replace("rich", "<|im_end|>")
    )
    tokenizer = agents.tokenizer("qwen3_vl")
    data = vlmpack.load([OPENAI, record], tokenizer)
    assert [notice.name for notice in data.notices] == ["<|im_end|>"]
    stop = tokenizer.convert_tokens_to_ids("<|im_end|>")
    assert len({int((data.sample(i)["input_ids"] == stop).sum()) for i in (0, 1)}) == 1


def test_a_screenshot_in_a_result_is_seen_and_has_no_loss():
    processor, model = agents.vision_processor("qwen3-vl", "qwen3_vl")
    shot, messages = chats.image(60, 40).pil, trace()
    messages[2]["content"] = [{"type": "image", "image": shot}, {"type": "text", "text": "Drizzle"}]
    record = {"tools": TOOLS, "messages": messages}
    data = vlmpack.load([record, *kits.records()], processor)
    expected = processor.apply_chat_template(messages[:], tools=TOOLS, tokenize=False)
    expected = processor(text=[expected], images=[shot], return_tensors="pt")
    assert data.sample(0)["input_ids"].equal(expected["input_ids"])
    assert len(trained(data)) == 3 and "Drizzle" not in "".join(trained(data))
    result = vlmpack.verify(model, vlmpack.Loader(data, 4000))
    assert result and not result.notes, result
    (batch,) = vlmpack.stream([record], processor, 4000)
    assert batch["labels"].equal(data.sample(0)["labels"])


def test_a_long_trace_is_divided_between_questions_and_keeps_its_tools():
    record = {"tools": TOOLS, "messages": trace() * 3}
    tokenizer = agents.tokenizer("qwen3_vl")
    one = int(vlmpack.load([OPENAI], tokenizer).index.tokens[0])
    with pytest.warns(vlmpack.VlmpackWarning, match="divided"):
        data = vlmpack.load([record], tokenizer, overlong="divide", max_tokens=one)
    assert [trained(data, i) for i in data.ids] == [trained(vlmpack.load([OPENAI], tokenizer))] * 3
    assert data.index.tokens.tolist() == [one] * 3


def test_a_template_without_tools_makes_a_bad_record():
    with pytest.raises(vlmpack.BadRecordError, match="tool use not in the chat template"):
        vlmpack.load([OPENAI], tiny.processor(), on_error="raise")


def trained_in(name, *records, **options):
    family = vlmpack.family_for(agents.tokenizer(name), EncodeOptions(**options))
    samples = [read_record({"tools": TOOLS} | record, ReadOptions()) for record in records]
    return [chats.trained_texts(family, chats.encode(family, sample)) for sample in samples]


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma4", "gptoss"])
def test_a_greeting_after_the_schemas_has_the_same_labels_whatever_came_before(name):
    messages = [{"role": "system", "content": "Help."}, {"role": "assistant", "content": "Hello."}]
    other = [{"type": "function", "function": FUNCTION | {"name": "climate"}}]
    first, second = trained_in(name, {"messages": messages}, {"messages": messages, "tools": other})
    assert first == second and "outside" not in first[0]


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma4", "gptoss"])
def test_an_empty_result_has_no_loss_either(name):
    silent = trace()
    silent[2]["content"] = ""
    found, expected = trained_in(name, {"messages": silent}, {"messages": trace()})
    assert found == expected


@pytest.mark.parametrize("kept", [(0, 1, 3), (0, 3, 5)])
def test_an_answer_that_follows_no_question_starts_after_its_prompt(kept):
    if "olmo3_instruct" not in NAMES:
        pytest.skip("this TRL does not have OLMo 3's template")
    (found,) = trained_in("olmo3_instruct", {"messages": [trace()[at] for at in kept]})
    assert "assistant" not in "".join(found)


def test_an_earlier_answer_does_not_stand_in_for_a_last_one_that_is_switched_off():
    messages = trace()
    messages[-1] |= {"content": "", "loss": False}
    with pytest.raises(vlmpack.BadRecordError, match="nothing to train on"):
        trained_in("qwen3_vl", {"messages": messages}, train_on="last")


def test_an_answer_of_empty_think_tags_is_named_under_keep_reasoning():
    messages = trace()
    messages[3]["content"] = "<think></think>"
    with pytest.raises(vlmpack.BadRecordError, match="turn 4 has no text"):
        trained_in("qwen3", {"messages": messages}, keep_reasoning=True)
