import copy
import json
from collections import Counter

import numpy as np
import pytest
from support.data import dataset, ids_in, llava_record, processor, write_jsonl, write_llava

import vlmpack


@pytest.fixture(scope="module")
def sources():
    return {"pictures": dataset(20, images=(1,)), "text": dataset(60, seed=1, images=(0,))}


def epoch_of(data, epoch=0, **settings):
    loader = vlmpack.Loader(data, 512, num_workers=0, **settings)
    loader.set_epoch(epoch)
    batches = list(loader)
    assert len(batches) == len(loader)
    return np.array(ids_in(batches))


def test_with_no_weights_each_sample_comes_once(sources):
    data = vlmpack.mix(list(sources.values()))
    assert sorted(epoch_of(data)) == list(range(80))
    assert data.sample(20)["input_ids"].equal(sources["text"].sample(0)["input_ids"])


def test_weights_by_samples(sources):
    ids = epoch_of(vlmpack.mix(sources, {"text": 1, "pictures": 3}))
    assert Counter(ids[ids < 20].tolist()) == dict.fromkeys(range(20), 3)
    assert len(set(ids[ids >= 20])) == (ids >= 20).sum() == 20


def test_weights_by_tokens(sources):
    data = vlmpack.mix(sources, [0.7, 0.3], by="tokens")
    ids = epoch_of(data)
    tokens = data.index.tokens[ids]
    assert tokens[ids < 20].sum() / tokens.sum() == pytest.approx(0.7, abs=0.03)


def test_a_down_weighted_source_rotates_through_all_its_samples(sources):
    data = vlmpack.mix(sources, repeats={"text": 0.4})
    seen = Counter(dict.fromkeys(range(20, 80), 0))
    for epoch in range(5):
        seen.update(i for i in epoch_of(data, epoch).tolist() if i >= 20)
        assert max(seen.values()) - min(seen.values()) <= 1
    assert set(seen.values()) == {2}


def test_the_split_comes_before_repeating_and_spans_the_sources(sources):
    data = vlmpack.mix([sources["pictures"], sources["pictures"]], repeats=[3, 1])
    train, val = data.split(eval_size=10)
    assert sorted(epoch_of(val)) == list(val.ids)
    assert val.ids[5:] == [i + 20 for i in val.ids[:5]]
    assert Counter(epoch_of(train).tolist()) == {i: 3 if i < 20 else 1 for i in train.ids}


def test_what_one_source_holds_out_is_left_out_of_all(sources):
    whole = sources["pictures"]
    train, val = whole.split(eval_size=5)
    assert len(vlmpack.mix([train, train, sources["text"]])) == 90
    mixed = vlmpack.mix({"a": train, "b": whole})
    assert mixed.ids == [*train.ids, *(i + 20 for i in train.ids)]
    assert len(vlmpack.mix([train, whole], keep_held_out=True)) == 35
    assert len(vlmpack.mix([train, val, whole])) == 40


def test_two_passes_see_both_halves_of_a_source_with_no_set_epoch(sources):
    mixture = vlmpack.mix(sources, repeats=[0.5, 1])
    loader = vlmpack.Loader(mixture, 512, num_workers=0)
    first, second = ({i for b in loader for row in b.sample_ids for i in row} for _ in range(2))
    assert first != first | second == set(mixture.ids)


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ({"weights": [1]}, "one weight for each"),
        ({"weights": [1, 0]}, "above 0"),
        ({"weights": {"text": 1}}, "'pictures' has no weight"),
        ({"repeats": {"txt": 2}}, "no source 'txt'"),
        ({"weights": [1, 1], "repeats": [1, 1]}, "not both"),
        ({"weights": [1, 1], "by": "bytes"}, "bytes"),
    ],
)
def test_unusable_proportions_are_refused(sources, how, message):
    with pytest.raises(vlmpack.SettingsError, match=message):
        vlmpack.mix(sources, **how)


def test_sources_measured_for_different_processors_are_refused(sources):
    other = copy.deepcopy(processor())
    other.image_processor.image_mean = [0.1, 0.2, 0.3]
    with pytest.raises(vlmpack.SettingsError, match="differ in image settings"):
        vlmpack.mix([sources["text"], vlmpack.load([llava_record("Hi")], other)])


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "photos").mkdir()
    write_llava(tmp_path / "photos", 4).rename(tmp_path / "photos.jsonl")
    write_jsonl(tmp_path / "chat.jsonl", [llava_record(f"Chat {n}") for n in range(6)])
    return tmp_path


def test_a_recipe_is_loaded_like_data(folder):
    (folder / "mix.yaml").write_text(
        "sources:\n- {path: photos.jsonl, image_root: photos, repeat: 2}\n- chat.jsonl\n"
    )
    data = vlmpack.load(folder / "mix.yaml", processor())
    assert sorted(epoch_of(data)) == [0, 0, 1, 1, 2, 2, 3, 3, *range(4, 10)]


def test_a_recipe_s_numbered_files_are_those_beside_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (beside := tmp_path / "sets").mkdir()
    for number in range(2):
        write_llava(tmp_path, 1, name=f"{number}.jsonl")
        write_llava(beside, 3, name=f"{number}.jsonl", first=3 * number)
    (beside / "recipe.yaml").write_text('sources: [{path: "{0..1}.jsonl"}]')
    assert len(vlmpack.load("sets/recipe.yaml", processor())) == 6


def test_an_internvl_meta_file_is_a_recipe(folder):
    meta = {
        "photos": {"root": "photos", "annotation": "photos.jsonl", "repeat_time": 2},
        "chat": {"root": "photos", "annotation": "chat.jsonl", "repeat_time": 0.5},
    }
    (folder / "meta.json").write_text(json.dumps(meta))
    ids = epoch_of(vlmpack.load(folder / "meta.json", processor()))
    assert ((ids < 4).sum(), (ids >= 4).sum()) == (8, 3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sources: [{path: chat.jsonl, wieght: 2}]", "source 1: unknown key 'wieght'"),
        ("sources: [{path: chat.jsonl, allow_urls: true}]", "unknown key 'allow_urls'"),
        ("sources: [{path: chat.jsonl, repeat: 1, repeat: 2}]", "given twice"),
        ("sources: [{path: chat.jsonl, repeat: lots}]", "lots"),
        ("sources: [{name: a}]", 'give a "path"'),
        ("sources: [&a chat.jsonl, *a]", "aliases"),
        ("sources: !!python/object/apply:os.getcwd []", "cannot read this recipe"),
        ("- chat.jsonl", 'a list under "sources"'),
    ],
)
def test_a_bad_recipe_is_refused_with_the_cause(folder, text, message):
    (folder / "mix.yaml").write_text(text)
    with pytest.raises(vlmpack.VlmpackError, match=message):
        vlmpack.load(folder / "mix.yaml", processor())


def test_a_recipe_s_numbers_may_have_an_exponent_and_a_huge_repeat_is_refused(tmp_path):
    write_llava(tmp_path, 4)
    recipe = tmp_path / "mix.yaml"
    recipe.write_text("sources: [{path: train.jsonl, repeat: 25e-1}]")
    assert len(ids_in(vlmpack.Loader(vlmpack.load(recipe, processor()), 512))) == 10
    recipe.write_text("sources: [{path: train.jsonl, repeat: 1e12}]")
    with pytest.raises(vlmpack.SettingsError, match="Lower its repeat count"):
        vlmpack.Loader(vlmpack.load(recipe, processor()), 512)
