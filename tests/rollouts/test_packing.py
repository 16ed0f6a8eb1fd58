import pickle
from collections import Counter

import numpy as np
import peft
import pytest
import torch
from PIL import ExifTags, Image
from support import kits, rollouts, tiny, video
from support.rollouts import picture, prompt

import vlmpack
from vlmpack import Rollout


def answered(ids, prompt_length):
    return Rollout(ids, np.arange(len(ids)) >= prompt_length)


def lengths(batches):
    return [row[-1].end for batch in batches for row in batch.segments if row]


def pack(own, name="text", **options):
    return vlmpack.pack_rollouts(own, kits.processor(name), model=kits.model(name), **options)


@pytest.mark.parametrize("seed", range(4))
def test_random_trees_keep_their_budget_and_their_values(seed):
    random, model = np.random.default_rng(seed), kits.model("text")
    own = []
    for _ in range(40):  # few words, so that many begin alike
        ids = random.integers(20, 22, random.integers(1, 12))
        own.append(Rollout(ids, (random.random(len(ids)) < 0.6) & (np.arange(len(ids)) > 0)))
    budget = (11, 16, 40, 500)[seed]
    batches = vlmpack.pack_rollouts(own, kits.processor("text"), model=model, max_tokens=budget)
    assert max(lengths(batches)) <= budget
    assert sorted(at for batch in batches for at in batch.sample_ids[0]) == list(range(40))
    assert [batch.ends_step for batch in batches] == [False] * (len(batches) - 1) + [True]
    assert batches[0].num_label_tokens == sum(each.scored.sum() for each in own)
    with torch.no_grad():
        for each, found in zip(own, batches.logprobs(model), strict=True):
            ids = torch.from_numpy(each.token_ids).long()
            expected = model(ids[None]).logits[0].log_softmax(-1)[range(len(ids) - 1), ids[1:]]
            torch.testing.assert_close(found, expected[each.scored[1:]])


def test_scored_tokens_are_shared_but_for_each_rollouts_last():
    start = [5, 6, 7, 8, 9, 10]
    own = [answered(ids, 2) for ids in (start, [*start, 11, 12], start, [*start[:4], 13, 14])]
    assert lengths(pack(own)) == [6 + 1 + 3 + 2]
    assert lengths(pack(own, share_prefix=False)) == [6 + 8 + 6 + 6]


def test_a_group_larger_than_a_row_is_divided():
    own = [answered([*range(20, 60), *[60 + at] * 10], 40) for at in range(8)]
    assert lengths(pack(own, max_tokens=80)) == [80, 80]
    long = [answered([*[20] * 4090, *[60 + at] * 10], 4090) for at in range(8)]
    assert lengths(pack(long)) == [4090 + 80]


def test_the_budget_of_images():
    processor = kits.processor("llava")
    own = [
        prompt(processor, [picture(20 + at, 30), "What?"]).then([9]).rollout() for at in range(5)
    ]
    batches = pack(own * 2, "llava", max_images=2)
    assert sorted(len(batch["pixel_values"]) for batch in batches) == [1, 2, 2]


def test_an_image_is_known_in_any_form_and_resized_once(tmp_path, monkeypatch):
    monkeypatch.setenv("VLMPACK_CACHE", str(cache := tmp_path / "cache"))
    processor, model, image = kits.processor("idefics3"), kits.model("idefics3"), picture(70, 31)
    episode = prompt(processor, [image, "What is it?"])
    image.save(path := tmp_path / "a.png")
    tensor = torch.from_numpy(np.array(image)).permute(2, 0, 1)
    forms = [image, image.copy(), np.array(image), tensor, path, str(path), path.read_bytes()]
    prompts = [Rollout(episode.ids, images=[form]) for form in forms]
    calls, kind = Counter(), type(processor.image_processor)
    vlmpack.pack_rollouts([], processor, model=model)
    real = kind.preprocess
    monkeypatch.setattr(kind, "preprocess", lambda *a, **k: calls.update([1]) or real(*a, **k))

    vlmpack.generate_shared(model, prompts, processor, pixels="exact", max_new_tokens=1)
    answer = episode.then([9, 10])
    own = [Rollout(answer.ids, answer.scored, each.images) for each in prompts]
    for _ in range(2):
        batches = vlmpack.pack_rollouts(own, processor, model=model, pixels="exact")
        batches.logprobs(model)
    assert lengths(batches) == [len(answer.ids) + len(forms) - 1]
    assert calls.total() == 1 and not cache.exists()
    assert len(pickle.dumps(own[0])) < 2 * len(pickle.dumps(image)) + 2000


@pytest.mark.parametrize("name", ["idefics3", "llava"])
def test_a_pil_image_is_seen_as_the_processor_saw_it(name):
    processor, model = kits.processor(name), kits.model(name)
    turned, clear = picture(40, 40).copy(), picture(40, 40).convert("RGBA")
    turned.getexif()[ExifTags.Base.Orientation] = 6
    turned.info["exif"] = turned.getexif().tobytes()
    clear.putalpha(Image.linear_gradient("L").resize(clear.size))
    for image in (turned, clear, picture(40, 40).convert("L"), picture(40, 40).convert("P")):
        episode = prompt(processor, [image, "What?"]).then([9, 10])
        expected = processor.image_processor([[image]], return_tensors="pt")["pixel_values"]
        (batch,) = vlmpack.pack_rollouts(
            [episode.rollout()], processor, model=model, pixels="exact"
        )
        torch.testing.assert_close(batch["pixel_values"] + 0, expected)


def test_a_processor_that_was_changed_is_followed():
    processor, model = tiny.build("idefics3")
    for is_tiled in (True, False):
        processor.image_processor.do_image_splitting = is_tiled
        episode = prompt(processor, [picture(70, 31), "What?"]).then([9])
        assert lengths(vlmpack.pack_rollouts([episode.rollout()], processor, model=model)) == [
            len(episode.ids)
        ]


def test_media_tokens_that_were_sampled_in_unscored_turns():
    processor, model = kits.processor("qwen2-vl"), kits.model("qwen2-vl")
    start, token = prompt(processor, [picture(70, 31), "What?"]), processor.image_token_id
    earlier = start.then([9, token, 10], scored=False).then([11, 12])
    masked = start.then([token] * 5, scored=False)
    everything = start.then([9, token, 10, 11, 12])
    everything = everything._replace(scored=[False] + [True] * (len(everything.ids) - 1))
    own = [each.rollout() for each in (earlier, masked, everything)]
    found = vlmpack.pack_rollouts(own, processor, model=model).logprobs(model)
    assert [len(each) for each in found] == [2, 0, len(everything.ids) - 1]
    torch.testing.assert_close(found[0], found[2][-2:])


@pytest.mark.filterwarnings("ignore:this model also attends")
def test_a_model_that_cannot_be_packed_gets_a_row_for_each_rollout():
    processor, model = tiny.build("mllama")
    start = prompt(processor, [picture(70, 31), "What?"])
    own, expected = [], []
    for answer in ([9, 10, 11], [12]):
        episode = start.then(answer)
        mask = episode.inputs["cross_attention_mask"]
        episode.inputs["cross_attention_mask"] = torch.cat([mask, *[mask[:, -1:]] * len(answer)], 1)
        own.append(episode.rollout())
        expected.append(rollouts.alone(model, episode)[0])
    found = vlmpack.pack_rollouts(own, processor, model=model).logprobs(model)
    torch.testing.assert_close(list(found), expected)
    how = {"max_new_tokens": 4, "eos_token_id": None}
    ids = vlmpack.generate_shared(model, [start.rollout()] * 2, processor, **how)
    assert ids.tolist() == model.generate(**start.arguments, **how).tolist() * 2


def test_no_rollouts_give_no_batches():
    assert len(pack([])) == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[1, 2]], [[0, 1]]), r"shape \[1, 2\]"),
        (([], []), "not empty"),
        (([1.0, 2.0], [0, 1]), "whole numbers"),
        (([1, -100], [0, 1]), "not labels"),
        (([1, 2, 3], [1]), "the prompt's included"),
        (([1, 2], [0, 0.5]), "true or false"),
        (([1, 2], [1, 1]), "nothing predicts it"),
    ],
)
def test_a_malformed_rollout_is_refused(arguments, message):
    with pytest.raises(vlmpack.DataError, match=message):
        Rollout(*arguments)


def test_errors_name_the_rollout():
    episode = prompt(kits.processor("qwen2-vl"), [picture(70, 31), "What?"]).then([9])
    for media in ([], [picture(70, 50)], [picture(20, 20)], [picture(70, 31)] * 2):
        own = [episode.rollout(), Rollout(episode.ids, episode.scored, media)]
        with pytest.raises(vlmpack.BadRecordError, match="rollout 1: media tokens out of place"):
            pack(own, "qwen2-vl")
    pixels = {"pixel_values": episode.inputs["pixel_values"]}
    with pytest.raises(vlmpack.BadRecordError, match=r"rollout 0.*image_grid_thw"):
        pack([Rollout(episode.ids, episode.scored, processed=pixels)], "qwen2-vl")
    with pytest.raises(vlmpack.SettingsError, match=r"rollout 0 .* raise max_tokens to 9"):
        pack([answered(range(20, 29), 2)], max_tokens=8)
    with pytest.raises(vlmpack.SettingsError, match="transform"):
        pack([], transform=print)


@pytest.mark.parametrize("processed", [False, True])
def test_a_frozen_tower_runs_once_for_generation_and_all_passes(processed):
    processor, tiles = kits.processor("idefics3"), []
    model, reference = kits.model("idefics3"), kits.model("idefics3").requires_grad_(False)
    for own in (model, reference):
        own.model.vision_model.register_forward_hook(lambda *call: tiles.append(len(call[2][0])))
    model.model.requires_grad_(False).text_model.requires_grad_(True)
    asked = [prompt(processor, [text, picture(70, 31)]) for text in ("What?", "Be brief.")]
    episodes = [each.then(answer) for each in asked for answer in ([9, 10], [11])]
    expected = rollouts.expected_of(model, episodes)
    once = tiles[0]
    tiles.clear()
    how = {"processor": processor, "pixels": "exact"}
    with vlmpack.hold_outputs(model, reference):
        prompts = [each.rollout(processed=processed) for each in asked]
        vlmpack.generate_shared(model, prompts, max_new_tokens=2, **how)
        own = [each.rollout(processed=processed) for each in episodes]
        batches = vlmpack.pack_rollouts(own, model=model, max_tokens=len(episodes[2].ids), **how)
        batches.logprobs(reference)
        rollouts.assert_as_alone(model, batches, expected)
    assert len(batches) > 1 and tiles == [once]


def test_a_clips_scan_is_not_stored(tmp_path, monkeypatch):
    monkeypatch.setenv("VLMPACK_CACHE", str(cache := tmp_path / "cache"))
    clip = {"video": video.write(tmp_path / "a.mp4", 8, 2), "video_start": 1}
    with pytest.raises(vlmpack.BadRecordError, match="out of place"):  # known once it is read
        vlmpack.pack_rollouts(
            [Rollout([9], videos=[clip])], video.processor("qwen2-vl"), model=kits.model("qwen2-vl")
        )
    assert not cache.exists()


@pytest.mark.filterwarnings("ignore:Position ids are not supported")
def test_prompt_tuning_is_scored_and_generated_unpacked():
    tokenizer, config = kits.processor("text"), {"task_type": "CAUSAL_LM", "num_virtual_tokens": 3}
    model = peft.get_peft_model(kits.model("text"), peft.PromptTuningConfig(**config))
    ids = torch.arange(20, 28)[None]
    expected = model(ids).logits[0, -4:-1].log_softmax(-1)[range(3), ids[0, -3:]]
    found = vlmpack.pack_rollouts([answered(ids[0], 5)] * 2, tokenizer, model=model).logprobs(model)
    torch.testing.assert_close(list(found), [expected] * 2)
    written = vlmpack.generate_shared(model, [Rollout(ids[0])] * 2, tokenizer, max_new_tokens=3)
    assert written.tolist() == model.generate(input_ids=ids, max_new_tokens=3).tolist() * 2


def test_flash_attention_gives_way_to_trees():
    own = [answered([5, 6, 7, last], 3) for last in (8, 9)]
    for options, expected in (({}, [5]), ({"share_prefix": False}, [8])):
        model = kits.model("text")
        model.config._attn_implementation = "flash_attention_2"
        batches = vlmpack.pack_rollouts(own, kits.processor("text"), model=model, **options)
        assert lengths(batches) == expected
        assert ("flash" in model.config._attn_implementation) == bool(options)
