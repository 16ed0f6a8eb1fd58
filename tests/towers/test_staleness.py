"""Whatever happens to a tower or to a batch after the batch was made, the result is right."""

import copy
import pickle
from functools import cache as once, partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest
import torch
from peft import LoraConfig, get_peft_model
from PIL import Image, ImageOps
from support import kits, towers

import vlmpack
from vlmpack.errors import BadRecordError, SettingsError
from vlmpack.models.towers import shelves

pytestmark = pytest.mark.usefixtures("cache")
_TOWER_LORA = {"r": 2, "target_modules": r".*vision_model.*q_proj", "init_lora_weights": False}


@once
def dataset():
    return vlmpack.load(towers.history_records(), kits.processor("idefics3"))


def loader_for(model, data=None, **options):
    data = data or dataset()
    return vlmpack.Loader(data, 2048, **{"model": model, "num_workers": 0} | options)


def kept_batch(**how):
    """A model, and a batch that was made with all its images kept."""
    model = towers.freeze(kits.model("idefics3").train(), **how)
    loader = loader_for(model)
    towers.gradients_of(model, loader)
    with towers.watching() as seen:
        (batch,) = loader
    assert not seen.decoded
    return model, batch


def check(model, batch):
    found = towers.gradients_of(model, [batch])
    towers.assert_equal(found, towers.gradients_alone(model, dataset()))


def tower_weight(model):
    return model.model.vision_model.encoder.layers[0].mlp.fc1.weight


def reload(model, **how):
    scaled = {name: 1.5 * each for name, each in model.state_dict().items()}
    model.load_state_dict(scaled, **how)


def adapt(model):
    adapted = get_peft_model(model, LoraConfig(**_TOWER_LORA))
    model.lm_head.requires_grad_(True)
    return adapted


@torch.enable_grad()
def halve(module, given, output):
    return output / 2


def prompt(model):
    """As tuners do that keep their weights outside the tower."""
    norm, model.prompt = model.model.vision_model.post_layernorm, torch.nn.Parameter(torch.ones(32))
    norm.forward = lambda hidden, usual=norm.forward: usual(*[hidden * model.prompt.cumsum(0)])


def patch(model):
    norm = model.model.vision_model.post_layernorm
    norm.forward = lambda hidden, usual=norm.forward: usual(hidden) / 2


CHANGES = {
    "thawed": lambda model: model.model.vision_model.requires_grad_(True),
    "projector thawed": lambda model: model.model.connector.requires_grad_(True),
    "reloaded": reload,
    "reassigned": lambda model: reload(model, assign=True),
    "edited": lambda model: tower_weight(model)[0, 1].add_(3),
    "edited through data": lambda model: tower_weight(model).data.mul_(3),
    "cast": lambda model: model.to(torch.float64),
    "rounded": lambda model: model.to(torch.bfloat16).float(),
    "hooked": lambda model: model.model.vision_model.post_layernorm.register_forward_hook(halve),
    "prompted": prompt,
    "patched": patch,
    "adapted": adapt,
    "merged": lambda model: adapt(model).merge_and_unload(),
}


@pytest.mark.parametrize("projector", [True, False])
@pytest.mark.parametrize("change", CHANGES)
def test_a_tower_that_changes_after_the_batch_was_made(change, projector):
    model, batch = kept_batch(projector=projector)
    CHANGES[change](model)
    check(model, batch)
    check(model, batch)  # which may now be kept under the new weights


def scale_in_place(module, given, output):
    output.mul_(2)


def steer(module, given, output):
    hidden = output[..., :4]
    hidden[:, 0] += 3


def shift(module, given, output):
    output += 1


def then_halved(usual):
    def forward(*args, **kwargs):
        output = usual(*args, **kwargs)
        output = output / 2
        return output  # noqa: RET504

    return forward


def then_steered(usual):
    def forward(*args, **kwargs):
        output = usual(*args, **kwargs)
        output[..., 0] = 3
        return output

    return forward


def given_less(usual):
    return lambda *args, **kwargs: usual(*args[:-1], args[-1].relu(), **kwargs)


@pytest.mark.parametrize("hook", [scale_in_place, steer, shift])
def test_a_hook_that_edits_in_place(hook):
    model, batch = kept_batch()
    model.model.vision_model.post_layernorm.register_forward_hook(hook)
    check(model, batch)


@pytest.mark.parametrize("on_class", [True, False])
@pytest.mark.parametrize("patch", [then_halved, then_steered, given_less])
def test_a_forward_that_calls_the_usual_one_and_does_more(patch, on_class, monkeypatch):
    model, batch = kept_batch()
    mlp = model.model.vision_model.encoder.layers[0].mlp
    owner = type(mlp) if on_class else mlp
    monkeypatch.setattr(owner, "forward", patch(owner.forward))
    check(model, batch)


def test_an_image_on_the_web_that_changed_is_not_trained_on_as_it_was(tmp_path):
    Image.new("RGB", (40, 30), "red").save(tmp_path / "a.png")
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/a.png"
        records = [{"images": [url], "texts": [{"user": "What is it?", "assistant": "Red."}]}]
        data = vlmpack.load(records, kits.processor("idefics3"), allow_urls=True)
        model = towers.freeze(kits.model("idefics3"))
        towers.gradients_of(model, loader_for(model, data))
        with towers.watching(model) as seen:
            towers.gradients_of(model, loader_for(model, data))
        assert (seen.work, seen.decoded) == (0, 0)
        Image.new("RGB", (40, 30), "blue").save(tmp_path / "a.png")
        with pytest.raises(BadRecordError, match="image changed"):
            list(loader_for(model, data))
        server.shutdown()


def test_an_edit_of_one_value_through_data_is_seen_by_the_next_epoch():
    model, _ = kept_batch()
    tower_weight(model).data[0, 1] += 3
    check(model, *loader_for(model))


def test_adapters_that_are_off_are_the_frozen_tower():
    model, batch = kept_batch()
    expected = model(**batch).loss
    adapted = adapt(model)
    assert not torch.allclose(adapted(**batch).loss, expected)
    with adapted.disable_adapter(), towers.watching(model) as seen:
        torch.testing.assert_close(adapted(**batch).loss, expected)
    assert not seen.work


def test_active_dropout_draws_anew_and_is_not_kept():
    model, batch = kept_batch()
    expected = model(**batch).loss
    model.model.vision_model.encoder.layers[0].self_attn.dropout = 0.9
    with torch.random.fork_rng():
        assert len({float(model(**batch).loss.detach()) for _ in range(3)}) == 3
    torch.testing.assert_close(model.eval()(**batch).loss, expected)


def test_autocast_has_outputs_of_its_own():
    model, batch = kept_batch()
    (plain,) = loader_for(model, vision_cache=False)
    with torch.autocast("cpu", torch.bfloat16), towers.watching(model) as seen:
        found = model(**batch).logits
        assert seen.work
        torch.testing.assert_close(found, model(**plain).logits)
    check(model, batch)


def test_a_frozen_tower_has_no_backward_pass_under_checkpointing():
    model = towers.freeze(kits.model("idefics3").train())
    model.gradient_checkpointing_enable()
    model.enable_input_require_grads()
    with towers.watching(model) as forward, torch.no_grad():
        model(**next(iter(loader_for(model, vision_cache=False))))
    loader = loader_for(model)
    off = loader_for(model, vision_cache=False, share_media=False, strategy="by-length")
    with towers.watching(model) as seen:
        outputs = [model(**batch) for batch in off]
        seen.work = 0
        sum(each.loss for each in outputs).backward()
    assert not seen.work
    model.zero_grad()
    for work in (forward.work, 0):
        with towers.watching(model) as seen:
            found = towers.gradients_of(model, loader)
        assert seen.work == work
    towers.assert_equal(found, towers.gradients_alone(model, dataset()))


@pytest.mark.parametrize("prepare", [vlmpack.use_packed_attention, lambda m: loader_for(m).model])
def test_another_model_gets_its_own_features(prepare):
    _, batch = kept_batch()
    teacher = towers.freeze(kits.model("idefics3").train())
    reload(teacher)
    check(prepare(teacher), batch)


def test_the_users_code_sees_the_usual_pixels_and_may_change_them():
    model, batch = kept_batch()
    (plain,) = loader_for(model).peek(loader_for(model).options)
    expected = plain.to("cpu")["pixel_values"]
    for copied in (lambda each: each, copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))):
        assert torch.equal(copied(batch["pixel_values"]), expected)
    mirrored = model(**{**batch, "pixel_values": expected.flip(-1)}).loss
    assert not torch.allclose(mirrored, model(**batch).loss)
    batch["pixel_values"].copy_(expected.flip(-1))
    torch.testing.assert_close(model(**batch).loss, mirrored)

    (batch,) = loader_for(model)
    check(model, batch)  # the mirrored ones were not kept
    batch["pixel_values"].requires_grad_()
    model(**batch).loss.backward()
    assert batch["pixel_values"].grad.any()


def test_a_copied_or_compiled_model_uses_what_is_kept():
    model, batch = kept_batch()
    expected = model(**batch).loss
    twin = copy.deepcopy(model)
    for each in (twin, torch.compile(twin, backend="eager")):
        with towers.watching(twin) as seen:
            torch.testing.assert_close(each(**batch).loss, expected)
        assert (seen.work, seen.decoded) == (0, 0)
    stock = vlmpack.use_packed_attention(kits.model("idefics3"))
    torch.testing.assert_close(torch.compile(stock, backend="eager")(**batch).loss, expected)
    tower_weight(twin).mul_(3)
    check(twin, batch)


def test_hooks_and_wrappers_that_only_watch_leave_the_cache_on(monkeypatch):
    (model, batch), calls = kept_batch(), []
    tower = model.model.vision_model
    usual = type(tower).forward

    def counted(*args, usual=tower.forward, **kwargs):
        calls.append(args)
        return usual(*args, **kwargs)

    def noted(module, given, output):
        module.calls += 1
        calls[len(calls) :] = [output[0].detach()]

    def timed(self, *args, **kwargs):
        start = len(calls)
        output = usual(self, *args, **kwargs)
        calls.append(len(calls) - start)
        return output

    monkeypatch.setattr(type(tower), "forward", timed)
    tower.forward, tower.calls = counted, 0
    tower.register_forward_hook(noted)
    tower.register_forward_hook(lambda *given: calls.append(given))
    model(**batch)
    assert not calls


def test_beam_search_takes_what_is_kept():
    model, data = kept_batch()[0].eval(), dataset().select([1])
    (batch,), alone = loader_for(model, data), data.sample(1)
    found, expected = (
        model.generate(each["input_ids"], pixel_values=pixels, num_beams=2, max_new_tokens=3)
        for each, pixels in ((batch, batch["pixel_values"]), (alone, alone["pixel_values"]))
    )
    assert torch.equal(found, expected)


def test_other_settings_of_the_processor_miss():
    model, _ = kept_batch()
    processor = copy.deepcopy(kits.processor("idefics3"))
    processor.image_processor.image_mean = [0.1, 0.2, 0.3]
    data = vlmpack.load(towers.history_records(), processor)
    found = towers.gradients_of(model, loader_for(model, data))
    towers.assert_equal(found, towers.gradients_alone(model, data))


def test_a_transform_is_never_served_from_the_cache():
    model, batch = kept_batch()
    loader = loader_for(model, transform=lambda image, _: ImageOps.invert(image), vision_cache=True)
    (expected,), (found,) = loader.peek(loader.options), loader
    torch.testing.assert_close(model(**found).loss, model(**expected.to("cpu")).loss)
    check(model, batch)


def test_an_image_that_the_users_code_changes_is_not_kept_under_its_first_content():
    image = Image.new("RGB", (40, 30), "red")
    records = [{"images": [image], "texts": [{"user": "What is it?", "assistant": "Red."}]}]
    data, model = vlmpack.load(records, kits.processor("idefics3")), kept_batch()[0]
    for colour in ("red", "blue", "green", "red"):
        image.paste(colour, (0, 0, 40, 30))
        found = towers.gradients_of(model, loader_for(model, data))
        towers.assert_equal(found, towers.gradients_alone(model, data))


def test_on_an_accelerator_nothing_waits_and_a_late_difference_stops(monkeypatch):
    class Slow(shelves.HostCopy):
        """Done only when the test says so, as if a device were behind the host."""

        is_done = False

    model, batch = kept_batch()
    monkeypatch.setattr("vlmpack.models.towers.weights.HostCopy", Slow)
    with monkeypatch.context() as patch:
        patch.setattr(Slow, "get", lambda self: pytest.fail("a step waited for the device"))
        check(model, batch)
        tower_weight(model).data.mul_(3)
        model(**batch)
    Slow.is_done = True
    with pytest.raises(SettingsError, match=r"changed through \.data"):
        model(**batch)
    check(model, batch)


@pytest.mark.parametrize("divides", [True, False])
def test_a_split_tower_runs_once_in_a_pass_even_if_its_output_does_not_divide(divides, monkeypatch):
    """A second run would wait for ranks that have no repeated image, and so run it once."""
    monkeypatch.setattr("vlmpack.models.towers.tower.is_split", lambda tower: True)
    if not divides:
        monkeypatch.setattr("vlmpack.models.seams._UNREAD", ())
    model, tiles = kits.model("idefics3").train(), []
    expected = towers.gradients_alone(model, dataset())
    model.model.connector.register_forward_hook(lambda *given: tiles.append(len(given[2])))
    for _ in range(2):
        towers.assert_equal(towers.gradients_of(model, loader_for(model)), expected)
    first, second = tiles
    assert (second < first) == divides


def test_asking_for_the_cache_needs_a_model():
    with pytest.raises(SettingsError, match="needs the model"):
        iter(vlmpack.Loader(dataset(), 2048, vision_cache=True))
