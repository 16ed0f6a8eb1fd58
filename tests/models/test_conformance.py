"""What every family must do, checked against its real processor and model classes."""

import copy
import pickle
from itertools import accumulate, permutations

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, example, given, settings, strategies as st
from support import chats, tiny
from support.chats import ask, image
from support.kits import gradients
from transformers import DynamicCache

from vlmpack.compat import transformers_is_before
from vlmpack.errors import BadRecordError, SettingsError, UnsupportedModelError
from vlmpack.models import CollateOptions, EncodeOptions, family_for
from vlmpack.models.attention.packed import find_decoder
from vlmpack.models.collator import Collator
from vlmpack.models.fingerprint import family_fingerprint
from vlmpack.models.guards import ForPreparedModel

pytestmark = pytest.mark.filterwarnings("ignore:no family covers", "ignore:this model can hand")
EXACT = CollateOptions(pixels="exact")
TOLERANCE = 1e-4
SHAPES = {
    "image_sizes",
    "image_grid_thw",
    "batch_num_images",
    "image_position_ids",
    "spatial_shapes",
}


def samples_of(kit):
    if kit.hears:
        return chats.spoken(images=kit.family.image_token_id is not None)
    samples = chats.conversations(images=kit.family.image_token_id is not None)
    if kit.family.name == "paligemma":  # which takes one question and one answer
        samples[-1] = chats.chat(*samples[-1].turns[-2:])
    return samples


def model_with(kit, attention):
    model = copy.deepcopy(kit.model)
    if attention == "sdpa" and not find_decoder(model)._supports_sdpa:
        pytest.skip("this model has only its eager attention")
    # These have a tower with no choice of attention.
    has_fixed_tower = kit.family.name == "gemma3n" or (kit.hears and kit.family.name == "gemma4")
    (find_decoder(model) if has_fixed_tower else model).set_attn_implementation(attention)
    return model


def alone(kit, model, samples):
    """Logits and summed loss of each sample, from the processor's own arguments."""
    logits, loss, count = [], 0, 0
    for sample in samples:
        arguments = chats.processed(kit.processor, sample)
        encoded = chats.encode(kit.family, sample)
        trained = torch.from_numpy(encoded.scored.repeat(encoded.repeats))[1:]
        logits.append(model(**arguments).logits[0])
        targets = arguments["input_ids"][0, 1:][trained]
        loss += torch.nn.functional.cross_entropy(
            logits[-1][:-1][trained], targets, reduction="sum"
        )
        count += len(targets)
    return logits, loss / count


def largest_difference(packed, rows, expected):
    pieces = []
    for logits, row in zip(packed, rows, strict=True):
        lengths = [item.encoded.tokens for item in row]
        pieces += logits[: sum(lengths)].split(lengths)
    return max((a - b).abs().max().item() for a, b in zip(pieces, expected, strict=True))


def test_ids_equal_the_processors(kit):
    for sample in samples_of(kit):
        encoded = chats.encode(kit.family, sample)
        expected = chats.processed(kit.processor, sample)["input_ids"][0]
        assert encoded.ids.repeat(encoded.repeats).tolist() == expected.tolist()


@settings(
    derandomize=True,
    deadline=None,
    max_examples=25,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(st.lists(st.tuples(st.integers(1, 500), st.integers(1, 500)), min_size=1, max_size=2))
@example([(1, 1)])
@example([(3, 3)])
@example([(499, 2)])
@example([(2, 499)])
@example([(32, 33)])
@example([(5, 261)])
def test_sizes_and_pixels_are_the_processors_for_any_shape(vision_kit, sizes):
    family, sample = vision_kit.family, ask(*[image(*size) for size in sizes], "What?")
    encoded = chats.try_encode(family, sample)
    if isinstance(encoded, BadRecordError):
        assert encoded.cause == "image shape refused"
        beside_another = ask(*[image(*size) for size in [*sizes, (40, 30)]], "What?")
        with pytest.raises((ValueError, RuntimeError)):
            chats.processed(vision_kit.processor, beside_another)
        return
    expected = chats.processed(vision_kit.processor, sample)
    rows = [chats.items(family, [sample])]
    exact, fast = chats.collate(family, rows, options=EXACT), chats.collate(family, rows)
    assert torch.equal(exact["input_ids"], expected["input_ids"])
    assert encoded.image_tokens == (expected["input_ids"] == family.image_token_id).sum()

    pixels = expected["pixel_values"]
    if pixels.ndim == 5:  # tiles, padded with zeros to the same number an image
        pixels = pixels.flatten(0, 1)[pixels.flatten(0, 1).flatten(1).any(1)]
    is_tiled = pixels.ndim > 2 and "image_grid_thw" not in expected
    assert encoded.images == (len(pixels) if is_tiled else len(sizes))
    assert torch.equal(exact["pixel_values"].flatten(), pixels.flatten())
    error = (fast["pixel_values"] - exact["pixel_values"]).abs().mean().item()
    assert error * family.normalization.std.max() < 0.5
    for key in SHAPES & set(expected):
        assert torch.equal(fast[key], expected[key])

    dummy = family.dummy().layout
    assert dummy.tiles <= encoded.images
    assert sum(dummy.runs) <= encoded.image_tokens + (family.name == "pixtral")
    assert family.dummies().tokens <= encoded.tokens - chats.encode(family, ask("What?")).tokens


@pytest.mark.parametrize("pad_is_eos", [False, True])
def test_labels_are_the_answers_and_their_stop_tokens(kit, pad_is_eos):
    processor = copy.deepcopy(kit.processor)
    tokenizer = getattr(processor, "tokenizer", processor)
    stop = "<|user|>" if kit.family.name == "glm4v" else tokenizer.eos_token
    if pad_is_eos:
        tokenizer.pad_token = stop
    family, samples = family_for(processor), samples_of(kit)
    items = chats.items(family, samples)
    batch = chats.collate(family, [items[:3], items[3:]], length=600)
    ids, labels = batch["input_ids"].flatten(), batch["labels"].flatten()
    assert torch.equal(labels[labels != -100], ids[labels != -100])
    *answers, rest = tokenizer.decode(labels[labels != -100]).split(stop)
    expected = [turn.text for each in samples for turn in each.turns if turn.role == "assistant"]
    assert ([answer.strip() for answer in answers], rest) == (expected, "")


def test_training_can_cover_the_last_turn_only_or_everything(kit):
    if kit.family.name == "paligemma":
        with pytest.raises(SettingsError, match="all of its prompt"):
            family_for(kit.processor, EncodeOptions(train_on="all"))
        assert "one question" in str(chats.try_encode(kit.family, chats.conversations()[-1]))
        return
    sample = samples_of(kit)[-1]
    last = family_for(kit.processor, EncodeOptions(train_on="last"))
    assert (
        chats.trained_texts(last, chats.encode(last, sample))
        == chats.trained_texts(kit.family, chats.encode(kit.family, sample))[1:]
    )
    encoded = chats.encode(family_for(kit.processor, EncodeOptions(train_on="all")), sample)
    assert encoded.label_tokens == encoded.tokens - encoded.image_tokens - 1


def test_text_never_becomes_a_control_token(kit):
    tokenizer = kit.family.tokenizer
    # PaliGemma's other added tokens spell boxes and masks, which answers must be able to hold.
    control = {i: token for i, token in tokenizer.added_tokens_decoder.items() if token.special}
    text = " ".join(token.content for token in control.values())
    plain, spelled = (chats.encode(kit.family, ask(t, answer=t)) for t in ("x", text))
    assert [i for i in spelled.ids if i in control] == [i for i in plain.ids if i in control]
    assert tokenizer.decode(spelled.ids).count(text) == 2


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_packed_logits_equal_those_alone(kit, attention):
    model, samples = model_with(kit, attention), samples_of(kit)
    items = chats.items(kit.family, samples)
    with torch.no_grad():
        expected, _ = alone(kit, model, samples)
        for rows, length, varlen in [
            ([items], None, False),
            ([items[:1], [], items[1:]], 600, False),
            ([items[:2], items[2:]], None, True),
        ]:
            options = CollateOptions(pixels="exact", varlen=varlen)
            packed = model(**chats.collate(kit.family, rows, length=length, options=options)).logits
            assert packed.isfinite().all()
            assert largest_difference(packed, rows, expected) < TOLERANCE
        options = CollateOptions(pixels="exact", padding_free=True)
        packed = model(
            **chats.collate(kit.family, [items[:2], [], items[2:]], options=options)
        ).logits
        assert packed.shape[:2] == (1, sum(item.encoded.tokens for item in items))
        assert largest_difference(packed, [items], expected) < TOLERANCE


@pytest.mark.parametrize("fault", ["mask", "cache", "positions"])
def test_the_comparison_fails_without_isolation(kit, fault):
    samples = samples_of(kit)
    rows = [chats.items(kit.family, samples)]
    batch = chats.collate(kit.family, rows, options=EXACT)
    has_hooks = isinstance(batch["position_ids"], ForPreparedModel)  # or the model would refuse it
    if fault == "mask":
        batch["attention_mask"] = torch.ones_like(batch["input_ids"])
    elif fault == "cache":
        batch["use_cache"] = True
        if kit.family.name in ("gemma3", "gemma4", "paligemma"):  # masks come before the cache
            name = "past_key_values" if transformers_is_before(5, 24) else "cache"
            batch[name] = DynamicCache(config=kit.model.config)
    else:
        del batch["position_ids"]
    with torch.no_grad():
        expected, _ = alone(kit, kit.model, samples)
        if not has_hooks:
            assert largest_difference(kit.model(**batch).logits, rows, expected) > 100 * TOLERANCE
        elif fault != "positions":  # a hook takes a mask or a cache away
            assert largest_difference(kit.model(**batch).logits, rows, expected) < TOLERANCE
        else:
            with pytest.raises(UnsupportedModelError, match="without its position_ids"):
                kit.model(**batch)


@pytest.mark.parametrize(
    ("attention", "checkpointing", "cuts"),
    [("sdpa", False, [4]), ("sdpa", True, [1, 3]), ("eager", False, [2, 2]), ("eager", True, [4])],
)
def test_loss_and_gradients_equal_those_alone(kit, attention, checkpointing, cuts):
    model, samples = model_with(kit, attention).train(), samples_of(kit)
    _, expected_loss = alone(kit, model, samples)
    expected = gradients(model, expected_loss)
    if checkpointing:
        tiny.enable_checkpointing(model)
    items = chats.items(kit.family, samples)
    rows = [items[end - cut : end] for cut, end in zip(cuts, accumulate(cuts), strict=True)]
    loss = model(**chats.collate(kit.family, rows, options=EXACT)).loss
    torch.testing.assert_close(loss, expected_loss)
    torch.testing.assert_close(gradients(model, loss), expected, atol=2e-5, rtol=1e-3)


def test_a_family_with_audio_conforms_too(audio_kit, tmp_path):
    """On samples with clips, in one of each test's cases."""
    test_ids_equal_the_processors(audio_kit)
    test_labels_are_the_answers_and_their_stop_tokens(audio_kit, pad_is_eos=True)
    test_text_never_becomes_a_control_token(audio_kit)
    test_packed_logits_equal_those_alone(audio_kit, "eager")
    test_the_comparison_fails_without_isolation(audio_kit, "mask")
    test_loss_and_gradients_equal_those_alone(audio_kit, "sdpa", True, [1, 3])
    test_a_batch_of_fillers_has_no_loss_and_no_gradient(audio_kit, True, False)
    test_a_family_is_the_same_after_pickling_and_after_saving(audio_kit, tmp_path)


@pytest.mark.parametrize("dummy_image", [False, True])
@pytest.mark.parametrize("padding_free", [False, True])
def test_a_batch_of_fillers_has_no_loss_and_no_gradient(kit, dummy_image, padding_free):
    model = copy.deepcopy(kit.model).train()
    options = CollateOptions(dummy_image=dummy_image, padding_free=padding_free)
    loss = model(**chats.collate(kit.family, [[], []], options=options)).loss
    found = gradients(model, loss)
    assert loss == 0 or (tiny.ignores_loss_arguments(model) and loss.isnan())
    assert found
    assert not any(gradient.any() for gradient in found.values())


@pytest.mark.parametrize("pixels", ["fast", "exact"])
def test_a_dummy_image_runs_the_vision_tower_and_changes_nothing(vision_kit, pixels):
    family, model = vision_kit.family, copy.deepcopy(vision_kit.model).train()
    rows = [chats.items(family, chats.conversations(images=False)[:2])]
    length = sum(item.encoded.tokens for item in rows[0]) + family.dummies().tokens
    options = CollateOptions(dummy_image=True, pixels=pixels)
    plain = model(**chats.collate(family, rows)).loss
    loss = model(**chats.collate(family, rows, length=length, options=options)).loss
    torch.testing.assert_close(loss, plain)

    real = chats.collate(family, [chats.items(family, samples_of(vision_kit)[:1])], options=options)
    assert real["input_ids"].shape[1] == chats.encode(family, samples_of(vision_kit)[0]).tokens
    with_dummy, without = gradients(model, loss), gradients(model, plain)
    assert set(with_dummy) == set(gradients(model, model(**real).loss)) > set(without)
    assert not any(with_dummy[name].any() for name in set(with_dummy) - set(without))


@pytest.mark.parametrize("pixels", ["fast", "exact"])
def test_uint8_pixels_normalise_to_the_same_floats(vision_kit, pixels):
    family = vision_kit.family
    rows = [chats.items(family, samples_of(vision_kit))]
    options = CollateOptions(uint8=True, pixels=pixels)
    if family.name == "general":  # whose padding of several images is no byte's value
        assert chats.collate(family, rows, options=options)["pixel_values"].is_floating_point()
        rows = [chats.items(family, [ask(image(90, 20), "What?")])]
    small = chats.collate(family, rows, options=options)
    floats = chats.collate(family, rows, options=CollateOptions(pixels=pixels))
    assert small["pixel_values"].dtype == torch.uint8
    normalised = Collator(family).normalize(small)
    normalised["pixel_values"] *= floats["pixel_values"] != 0  # the model drops what pads images
    torch.testing.assert_close(normalised, floats)
    assert Collator(family).normalize(floats)["pixel_values"] is floats["pixel_values"]


def test_collation_refuses_images_that_the_tokens_were_not_made_for(vision_kit):
    family = vision_kit.family
    (item,) = chats.items(family, [ask(image(90, 20), "What?")])
    others = [[], [*item.images] * 2]
    if chats.encode(family, ask(image(64, 64), "What?")).tokens != item.encoded.tokens:
        others.append([np.zeros((64, 64, 3), np.uint8)])
    for images in others:
        with pytest.raises(BadRecordError, match="image size changed"):
            chats.collate(family, [[chats.item_with(family, item.encoded, images)]])


def test_a_family_is_the_same_after_pickling_and_after_saving(kit, tmp_path):
    kit.processor.save_pretrained(tmp_path)
    kit.model.config.save_pretrained(tmp_path)
    expected = chats.collate(kit.family, [chats.items(kit.family, samples_of(kit))])
    for family in (pickle.loads(pickle.dumps(kit.family)), family_for(tmp_path)):
        assert family_fingerprint(family) == family_fingerprint(kit.family)
        # transformers 5.6 loads SmolVLM's processor with PIL, whose resizing differs a little.
        same = getattr(family, "uses_pil", None) == getattr(kit.family, "uses_pil", None)
        found = chats.collate(family, [chats.items(family, samples_of(kit))])
        torch.testing.assert_close(found, expected, atol=1e-5 if same else 0.3, rtol=0)


def test_a_family_accepts_its_own_model(kit):
    kit.family.check_model(kit.model.config)
    assert kit.family.image_token_id == getattr(kit.model.config, "image_token_id", None)


@pytest.mark.parametrize("order", list(permutations(range(4)))[::3])
@pytest.mark.parametrize("name", sorted(tiny.TWO_WAY))
def test_two_way_samples_are_isolated_in_any_order(kits, name, order):
    kit = kits(name)
    samples = [samples_of(kit)[at] for at in (*order, *order[::-1])]
    items = chats.items(kit.family, samples)
    rows = [items[:2], items[2:]]
    with torch.no_grad():
        expected, _ = alone(kit, kit.model, samples)
        packed = kit.model(**chats.collate(kit.family, rows, options=EXACT)).logits
    assert largest_difference(packed, rows, expected) < TOLERANCE


@pytest.mark.skipif(transformers_is_before(5, 23), reason="it reads token types by index")
def test_gemma3_needs_more_than_restarting_positions(kits):
    # If this fails, transformers has changed, and Gemma3Family can restart every sample at 0.
    kit = kits("gemma3")
    samples = samples_of(kit)
    rows = [chats.items(kit.family, samples)]
    batch = chats.collate(kit.family, rows, options=EXACT)
    batch["position_ids"] = torch.cat([torch.arange(item.encoded.tokens) for item in rows[0]])[None]
    with torch.no_grad():
        expected, _ = alone(kit, kit.model, samples)
        assert largest_difference(kit.model(**batch).logits, rows, expected) > 100 * TOLERANCE
