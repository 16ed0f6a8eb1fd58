"""Pre-training texts and interleaved documents."""

import re

import pytest
from support import chats, data as files, kits, tiny

import vlmpack
from vlmpack.report.sample_view import spans

pytestmark = pytest.mark.filterwarnings("ignore::vlmpack.VlmpackWarning")
SIZES = [(70, 31), (20, 45), (64, 64)]


def interleaved(*texts):
    pictures = [chats.image(*size).pil for size in SIZES]
    return {"texts": list(texts), "images": [None if t else pictures.pop(0) for t in texts]}


def trained(data, sample_id):
    return "".join(span.text for span in spans(data, sample_id) if span.trained)


def test_a_text_needs_no_chat_template():
    tokenizer = tiny.tokenizer_with("</s>", add_bos_token=True)
    records = [
        {"text": "A red square."},
        {"messages": [{"role": "pretrain", "content": "A red square."}]},
    ]
    data = vlmpack.load(records, tokenizer)
    expected = tokenizer("A red square." + tokenizer.eos_token)["input_ids"]
    for batch in map(data.sample, (0, 1)):
        assert batch["input_ids"].tolist() == [expected]
        assert batch["labels"].tolist() == [[-100, *expected[1:]]]


@pytest.mark.parametrize(
    ("name", "image"),
    [("qwen3-vl", "<|vision_start|><|image_pad|><|vision_end|>"), ("idefics3", "<image>")],
)
def test_an_interleaved_document_has_the_processors_ids_and_loss_on_its_text(name, image):
    record, processor = (
        interleaved(None, "A cup.", "It is red.", None, "A mug."),
        kits.processor(name),
    )
    data = vlmpack.load([record, {"text": "No picture."}], processor)
    end = processor.tokenizer.eos_token
    text = f"{image}A cup.\n\nIt is red.{image}A mug.{end}"
    images = [each for each in record["images"] if each]
    expected = processor(text=[text], images=[images], return_tensors="pt")["input_ids"]
    assert data.sample(0)["input_ids"].equal(expected)
    assert trained(data, 0) == text.replace(image, "")
    assert vlmpack.verify(kits.model(name), vlmpack.Loader(data, 600))


@pytest.mark.parametrize("loader", ["load", "stream"])
def test_a_long_document_is_divided_between_images_and_nothing_is_lost(loader):
    texts = [" ".join(files.WORDS[at:] * repeat) for at, repeat in [(0, 1), (1, 1), (2, 9)]]
    record = interleaved(None, texts[0], None, texts[1], None, f"{texts[2]}.\n\n{'红' * 90}")
    processor, limits = kits.processor("qwen3-vl"), {"overlong": "divide", "max_tokens": 90}
    how = {"shuffle": False, "strategy": "pad", "max_tokens": 90}
    if loader == "load":
        batches = list(vlmpack.Loader(vlmpack.load([record], processor, **limits), **how))
    else:
        batches = list(vlmpack.stream([record], processor, **how | limits))
    decoded = [
        processor.decode(batch["input_ids"][0][batch["attention_mask"][0] > 0]) for batch in batches
    ]
    assert decoded[1].startswith("<|vision_start|>") and len(decoded) > 4
    words = re.sub(r"<\|(vision|image)_\w+\|>", "", "".join(decoded))
    assert words == "".join(filter(None, record["texts"])) + processor.tokenizer.eos_token
    grids = [grid for batch in batches[:2] for grid in batch["image_grid_thw"].tolist()]
    pictures = [each for each in record["images"] if each]
    assert grids == processor.image_processor(pictures)["image_grid_thw"].tolist()


def test_a_text_with_markers_is_a_document_on_request():
    record = {"text": "See <image> here.", "image": chats.image(70, 31).pil}
    data = vlmpack.load([record], kits.processor("qwen3-vl"), layout="document")
    assert [type(part).__name__ for part in data.conversation(0).turns[0].parts] == [
        "str",
        "ImageRef",
        "str",
    ]
