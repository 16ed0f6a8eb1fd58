"""Every family runs its tower once for each distinct part, and gives the samples' own gradients."""

import pytest
from support import kits, sharing, tiny, towers, video

import vlmpack

pytestmark = pytest.mark.filterwarnings("ignore:no family covers", "ignore:this model can hand")
# These have no encoder layers to leave out, or none of transformers' own.
_NO_LAYERS = ("gemma4-unified", "gemma3n")


def check(model, data, has_layers=True):
    """Half of the samples are kept first, so that a batch has hits, misses and repeats."""

    def run(ids=data.ids, **options):
        options |= {"model": model, "num_workers": 0}
        loader = vlmpack.Loader(data.select(ids), int(data.index.tokens.sum()) + 99, **options)
        with towers.watching(model) as seen:
            return towers.gradients_of(model, loader), seen

    with towers.watching(model) as alone:
        expected = towers.gradients_alone(model, data)
    found, once = run(share_prefix=False)
    towers.assert_equal(found, expected)
    assert 0 < once.work < 0.9 * alone.work

    for projector in [False] * has_layers + [True]:
        towers.freeze(model, projector=projector)
        trained = {name for name, weight in model.named_parameters() if weight.requires_grad}
        expected = {name: each for name, each in expected.items() if name in trained}
        run(data.ids[:2], vision_cache=True)
        found, mixed = run(vision_cache=True)
        towers.assert_equal(found, expected)
        assert 0 < mixed.work < once.work
        assert 0 < mixed.decoded < once.decoded
        found, kept = run(vision_cache=True)
        towers.assert_equal(found, expected)
        assert (kept.work, kept.decoded) == (0, 0)


@pytest.mark.parametrize("name", tiny.VISION_FAMILIES)
def test_images(name, cache):
    records = [*towers.history_records(3), sharing.record([], ("2 + 2?", "4"))]
    records.append(sharing.record([(2, (64, 64)), (2, (64, 64))], ("Alike?<image><image>", "Yes")))
    data = vlmpack.load(records, kits.processor(name))
    check(kits.model(name).train(), data, name not in _NO_LAYERS)


@pytest.mark.parametrize("name", [name for name in tiny.AUDIO_FAMILIES if "unified" not in name])
def test_audio(name, cache):
    model, lengths = kits.model(name).train(), (8_400, 11_001, 8_400, 7_000, 7_000)
    if name == "qwen2-audio" and not hasattr(model, "model"):
        pytest.skip("this transformers has no inner model to take the seam")
    records = [
        {"question": f"{word} is it?<audio>", "answer": "No", "audio": kits.spoken(length)}
        for word, length in zip(("Why", "How", "What", "Which", "Where"), lengths, strict=True)
    ]
    check(model, vlmpack.load(records, kits.processor(name)), has_layers=False)


@pytest.mark.parametrize("name", video.FAMILIES)
def test_videos_among_images(name, cache, tmp_path):
    clips = [video.write(tmp_path / f"{n}.mp4", n, size=(32, 32)) for n in (2, 4, 3)]
    records = [
        video.record([clips[at]], f"{word} is it?")
        for word, at in [("Why", 0), ("How", 1), ("What", 0), ("Which", 2), ("Where", 2)]
    ]
    data = vlmpack.load(
        [*records, *towers.history_records(1)], video.processor(name), image_root=tmp_path
    )
    check(video.model(name).train(), data, name not in _NO_LAYERS)
