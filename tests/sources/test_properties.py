import json
from contextlib import suppress
from itertools import count
from unittest.mock import patch

import pytest
from hypothesis import HealthCheck, given, settings, strategies as st
from support.containers import answers, container_bytes, picture, questions, scan, write
from support.records import read_record

from vlmpack.errors import BadRecordError, DataError
from vlmpack.questions import UnclearSourceError
from vlmpack.sample import ImageRef
from vlmpack.sources import ReadOptions, decode_image, probe_image
from vlmpack.sources.containers import byte_shard
from vlmpack.sources.containers.json_scanner import JsonScanner
from vlmpack.sources.containers.text import lines
from vlmpack.sources.records import fields

pytestmark = pytest.mark.filterwarnings("ignore")
quick = settings(
    max_examples=60,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)

awkward = st.text('ab"\\\n\t,;[]{}é猫 :', max_size=8)
edits = st.lists(
    st.tuples(st.floats(0, 1), st.integers(0, 3), st.binary(max_size=3)), min_size=1, max_size=3
)
file_numbers = count()


def nested(keys, leaves):
    return st.recursive(
        leaves,
        lambda v: st.lists(v, max_size=3) | st.dictionaries(keys, v, max_size=4),
        max_leaves=10,
    )


def in_chunks(data, size):
    return (data[start : start + size] for start in range(0, len(data), size))


def damaged(data, changes):
    for where, removed, inserted in changes:
        at = int(where * len(data))
        data = data[:at] + inserted + data[at + removed :]
    return data


@quick
@given(
    st.lists(
        st.dictionaries(awkward, nested(awkward, awkward | st.integers()), max_size=3), max_size=4
    ),
    st.integers(1, 20),
    st.sampled_from([None, 1]),
    st.booleans(),
)
def test_the_scanner_finds_what_a_json_parser_finds_wherever_chunks_end(
    records, size, indent, keyed
):
    data = json.dumps(
        dict(enumerate(records)) if keyed else records, indent=indent, ensure_ascii=False
    ).encode()
    spans = list(JsonScanner(in_chunks(data, size), keyed=keyed, max_bytes=10**6, max_depth=64))
    assert [json.loads(span.raw) for span in spans] == records
    for span in spans:
        assert data[span.offset :].startswith(span.raw)
        assert span.line == data.count(b"\n", 0, span.offset) + 1


@quick
@given(st.text("a\r\n", max_size=20), st.integers(1, 5))
def test_lines_are_the_same_wherever_chunks_end(text, size):
    expected = [
        (len(line), line if len(line) <= 4 else None) for line in text.encode().splitlines(True)
    ]
    assert list(lines(byte_shard.as_file(in_chunks(text.encode(), size)), 4)) == expected


@pytest.mark.parametrize("kind", ["csv", "tsv", "jsonl", "json.gz"])
@quick
@given(texts=st.lists(awkward.filter(str.strip), min_size=1, max_size=4))
def test_any_text_comes_back_as_it_was_written(tmp_path, kind, texts):
    data = container_bytes(kind, [{"question": text, "answer": text} for text in texts])
    with patch.object(byte_shard, "CHUNK_BYTES", 64):
        assert answers(write(tmp_path / f"{next(file_numbers)}.{kind}", data)) == texts


@pytest.mark.parametrize("kind", ["csv", "jsonl", "json", "jsonl.gz", "tar", "parquet", "arrow"])
@quick
@given(changes=edits)
def test_a_damaged_file_gives_samples_that_read_back_or_a_data_error(tmp_path, kind, changes):
    data = damaged(container_bytes(kind, questions(10)), changes)
    with suppress(DataError):
        scan(write(tmp_path / f"{next(file_numbers)}.{kind}", data))  # compares `read` with `scan`


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "GIF"])
@quick
@given(changes=edits)
def test_a_damaged_image_is_refused_or_decodes_to_the_size_measured(kind, changes):
    options = ReadOptions(max_image_pixels=10**6)
    ref = ImageRef(name="x", data=damaged(picture(9, 5, kind), changes))
    with suppress(BadRecordError):
        width, height = probe_image(ref, options).size
        assert decode_image(ref, options).shape == (height, width, 3)


WORDS = st.sampled_from(
    [
        *fields.ALIASES,
        "role",
        "content",
        "type",
        "image",
        "text",
        "user",
        "assistant",
        "loss",
        "bytes",
        "x_ratings",
        "<image>",
        "__key__",
        "json",
        "",
    ]
)
VALUES = nested(WORDS, WORDS | st.sampled_from([None, True, 0, 1.5, b"x"]))


@settings(quick, max_examples=300)
@given(
    st.dictionaries(WORDS, VALUES, max_size=4),
    st.sampled_from([{}, {"question": "Q", "answer": "A"}]),
)
def test_any_record_gives_something_to_train_on_or_a_bad_record_error(noise, sound):
    with suppress(BadRecordError, UnclearSourceError):
        turns = read_record(sound | noise, ReadOptions(min_rating=1)).turns
        trained = [turn for turn in turns if turn.role in ("assistant", "document")]
        assert any(turn.trainable and not turn.is_empty for turn in trained)
        assert all(part != "" for turn in turns for part in turn.parts)
