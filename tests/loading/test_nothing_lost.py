"""Under default settings a loader trains on every sound sample, or stops and says how to."""

import re
from functools import partial

import pytest
from support.data import ids_in, image_bytes, llava_record, processor, write_llava

import vlmpack
from vlmpack.questions import UnclearSourceError

pytestmark = pytest.mark.filterwarnings("ignore::vlmpack.VlmpackWarning")


def loaded(source, max_tokens, **options):
    return vlmpack.Loader(vlmpack.load(source, processor()), max_tokens, num_workers=0, **options)


def streamed(source, max_tokens, **options):
    return vlmpack.stream(source, processor(), max_tokens, num_workers=0, **options)


both = pytest.mark.parametrize("make", [loaded, streamed])


def about(*pictures, words=1):
    turn = {"user": f"What of {pictures}?", "assistant": " ".join(["red"] * words)}
    return {"images": [image_bytes(picture) for picture in pictures], "texts": [turn]}


def rows_in(batches):
    return [row for batch in batches for row in batch.sample_ids if row]


@both
@pytest.mark.parametrize(
    "options",
    [{}, {"strategy": "greedy"}, {"strategy": "by-length"}, {"share_prefix": True}],
    ids=str,
)
@pytest.mark.parametrize("budget", ["images", "image_tokens"])
def test_a_sample_over_an_image_budget_gets_a_row_of_its_own(make, budget, options):
    source = [about(0, 1, 2), about(0, 1, 2, 3), about(0), about(4), about(), about(words=2)]
    limit = {f"max_{budget}": int(getattr(vlmpack.load(source, processor()).index, budget)[2]) * 2}
    rows = rows_in(make(source, 2000, **limit, **options))
    assert [0] in rows and [1] in rows and (len(rows) < 6 or "by-length" in options.values())
    assert sorted(i for row in rows for i in row) == list(range(6))
    strict = make(source, 2000, **limit, own_rows=False, overlong="skip")
    assert sorted(ids_in(strict)) == [2, 3, 4, 5]


def test_so_it_does_in_steps_of_a_given_size():
    source = [about(0, 1, 2), *map(about, range(3, 8))]
    rows = rows_in(loaded(source, 2000, max_images=10, samples_per_step=3))
    assert [0] in rows and sorted(i for row in rows for i in row) == list(range(6))


@both
@pytest.mark.parametrize("padding", ["longest", "max_tokens"])
def test_text_that_leaves_no_room_for_the_dummy_image_gets_a_row_of_its_own(make, padding):
    source = [about(words=300), about(0), about()]
    length = int(vlmpack.load(source, processor()).index.tokens[0])
    rows = rows_in(make(source, length, padding=padding))
    assert [0] in rows and sorted(i for row in rows for i in row) == [0, 1, 2]


@both
def test_samples_over_max_tokens_stop_with_the_budget_that_holds_them(make):
    source = [about(0), about(words=400), about(1, words=500), about()]
    with pytest.raises(vlmpack.SettingsError, match=r'2 of the 4 .*record 2.*"skip"') as stop:
        next(iter(make(source, 300)))
    enough = int(re.search(r"pass max_tokens=(\d+)", str(stop.value))[1])
    assert sorted(ids_in(make(source, enough))) == [0, 1, 2, 3]
    with pytest.raises(vlmpack.SettingsError, match="1 of the 4"):
        next(iter(make(source, enough - 1)))
    for asked in ({"overlong": "skip"}, {"max_sample_tokens": 300}):
        batches = make(source, 300, **asked)
        assert sorted(ids_in(batches)) == [0, 3]
        assert [entry.id for entry in batches.skipped] == [1, 2]


def test_skip_may_be_given_to_load():
    data = vlmpack.load([about(0), about(words=400)], processor(), overlong="skip")
    assert ids_in(vlmpack.Loader(vlmpack.mix([data]), 300)) == [0]


@both
@pytest.mark.parametrize(("count", "stops"), [(3, True), (99, True), (100, False)])
def test_over_one_percent_of_bad_records_stop_before_the_first_batch(make, count, stops):
    source = [{"answer": "red", "question": "?", "image": b"junk"}]
    source += [llava_record(f"{n}?") for n in range(count - 1)]
    if stops:
        with pytest.raises(vlmpack.DataError, match=rf"1 of {count} records.*max_bad_fraction"):
            next(iter(make(source, 300)))
        assert len(vlmpack.load(source, processor(), on_error="skip")) == count - 1
    else:
        assert len(ids_in(make(source, 300))) == 99


def test_one_image_in_a_few_that_does_not_decode_stops_a_stream(tmp_path):
    path = write_llava(tmp_path, 4)
    (tmp_path / "0.jpg").write_bytes((tmp_path / "0.jpg").read_bytes()[:-500])
    with pytest.raises(vlmpack.DataError, match="1 of 4 records"):
        list(streamed(path, 300))


@pytest.mark.parametrize("side", ["train", "eval"])
def test_a_stream_s_split_stops_rather_than_lose_records_with_two_images(side):
    source = [about(n, n + 100) for n in range(20)]
    make = partial(streamed, source, 900, eval_fraction=0.3)
    with pytest.raises(UnclearSourceError) as stop:
        next(iter(make(side=side)))
    sides = (ids_in(make(side=each, **stop.value.options)) for each in ("train", "eval"))
    assert sorted(i for ids in sides for i in ids) == list(range(20))


@pytest.mark.parametrize("side", ["train", "eval"])
def test_a_stream_s_split_stops_rather_than_part_the_answers_to_one_prompt(side):
    source = [llava_record(f"{n}?", answer) for n in range(30) for answer in ("red", "blue")]
    with pytest.raises(UnclearSourceError, match="one prompt") as stop:
        next(iter(streamed(source, 900, eval_fraction=0.3, side=side)))
    ids = ids_in(streamed(source, 900, eval_fraction=0.3, side=side, **stop.value.options))
    assert 0 < len(ids) == 2 * len({i // 2 for i in ids}) < 60
    poems = [llava_record("A poem?", f"red {n}") for n in range(60)]
    assert 0 < len(ids_in(streamed(poems, 900, eval_fraction=0.3, side=side))) < 60


def test_a_stream_with_no_sample_says_where_its_records_went():
    with pytest.raises(vlmpack.DataError, match=r"give no sample\. It left out 2 \(over budget"):
        list(streamed([about(words=400), about(words=500)], 300, overlong="skip"))
    with pytest.raises(vlmpack.DataError, match=r"on the eval side.*others are on the other side"):
        list(streamed([about(0), about(1)], 300, eval_fraction=1e-9, side="eval"))
