"""States that a release saved mid-epoch resume to the batches that the release gave.

Never rewrite a file under stored/. With a release's source on the path, this adds those it lacks:

    PYTHONPATH=tests python tests/package/test_stored_states.py
"""

import json
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import transformers
from support.stored import check_resuming, store

import vlmpack

STORED = Path(__file__).with_name("stored")
INPUTS = STORED / "inputs"
RELEASES = sorted(folder.name for folder in STORED.glob("[0-9]*"))
BEFORE_SAVING = 3
FAMILIES = INPUTS / "families"
WITH_VIDEO = "gemma4 gemma4-unified internvl llava-onevision qwen2-vl qwen2.5-vl qwen3-vl smolvlm2"

pytestmark = pytest.mark.filterwarnings("ignore::vlmpack.VlmpackWarning")


@cache
def load(name, processor="processor", **options):
    return vlmpack.load(INPUTS / name, INPUTS / processor, image_root=INPUTS, **options)


def local_plan(**ranks):
    return vlmpack.Loader(load("shards"), 400, shard_window=2, ranks_per_node=2, seed=3, **ranks)


def mixture(**amounts):
    return vlmpack.mix({"one": load("train.jsonl"), "many": load("shards")}, **amounts)


def weighted_mixture(**ranks):
    return vlmpack.Loader(mixture(weights=[3, 1], by="tokens"), 400, seed=3, **ranks)


def repeated_mixture(**ranks):
    train, _ = mixture(repeats=[2, 0.5]).split(eval_fraction=0.1)
    return vlmpack.Loader(train, 400, seed=3, **ranks)


def split(side, **ranks):
    return vlmpack.Loader(load("shards").split(eval_fraction=0.4, seed=7)[side], 400, **ranks)


def several_ranks(**ranks):
    return vlmpack.Loader(load("shards"), 400, max_images=12, batch_size=2, grad_accum=2, **ranks)


def divided(**ranks):
    return vlmpack.Loader(load("shards", overlong="divide", max_tokens=120), 400, **ranks)


def qwen(**ranks):
    return vlmpack.Loader(load("shards", "qwen"), 400, batch_size=2, seed=3, **ranks)


def stream(name, processor="processor", **options):
    return vlmpack.stream(
        INPUTS / name, INPUTS / processor, 400, image_root=INPUTS, seed=3, **options
    )


def of_family(family, name, max_tokens, loading=(), **options):
    return vlmpack.Loader(
        load(name, FAMILIES / family, **dict(loading)), max_tokens, seed=3, **options
    )


def plain_family(family, **ranks):
    name = "text.jsonl" if family == "text" else "questions.jsonl"
    strategy = "by-length" if family == "mllama" else "optimal"
    return of_family(family, name, 400, strategy=strategy, **ranks)


def custom_model(kind, **ranks):
    tokenizer = transformers.AutoTokenizer.from_pretrained(FAMILIES / "text")
    if kind == "fixed":
        processor = vlmpack.FixedImageProcessor(tokenizer, 16, 4, shift_labels=True)
    else:
        names = ["image_token", "global_image_token", "r1c1", "r1c2", "r2c1", "r2c2"]
        tokens = {name: f"<|{name}|>" for name in names}
        tokenizer.add_tokens(list(tokens.values()), special_tokens=True)
        sizes = {"vit_img_size": 16, "mp_image_token_length": 4, "max_img_size": 32}
        config = SimpleNamespace(**sizes, vlm_extra_tokens=tokens)
        processor = vlmpack.NanoVLMProcessor(tokenizer, config)
    return vlmpack.Loader(vlmpack.load(INPUTS / "questions.jsonl", processor), 400, **ranks)


def divided_and_shared(**ranks):
    data = load("shards", FAMILIES / "qwen2-vl", overlong="divide", max_tokens=200)
    return vlmpack.Loader(data, 800, share_prefix=True, **ranks)


def sized_steps(**options):
    return vlmpack.Loader(load("shards"), 400, samples_per_step=24, seed=3, **options)


questions = partial(of_family, "qwen2-vl", "questions.jsonl", 200)
pairs = partial(of_family, "idefics3", "pairs.jsonl", 300)

# How each loader is made, and on how many ranks.
ALL_FRAMES = {"num_frames": 8192}
CASES = {
    "local-plan": (local_plan, 4),
    "weighted-mixture": (weighted_mixture, 2),
    "repeated-mixture": (repeated_mixture, 1),
    "split-train": (partial(split, 0), 1),
    "split-eval": (partial(split, 1), 1),
    "several-ranks": (several_ranks, 3),
    "divided": (divided, 1),
    "qwen": (qwen, 2),
    "stream-shards": (partial(stream, "shards", window=2, grad_accum=2), 2),
    "stream-parquet": (partial(stream, "rows.parquet", window=16, eval_fraction=0.2), 3),
    "stream-row-groups": (partial(stream, "rows.parquet", window=16, batch_size=2), 1),
    "stream-qwen": (partial(stream, "shards", "qwen", window=16), 2),
    "shared": (partial(questions, share_prefix=True), 2),
    "shared-in-threes": (partial(questions, share_prefix=3, grad_accum=2), 1),
    "shared-text": (partial(of_family, "text", "text.jsonl", 250, share_prefix=True), 1),
    "shared-divided": (divided_and_shared, 2),
    "pairs": (pairs, 2),
    "pairs-shared": (partial(pairs, share_prefix=True), 1),
    "samples-per-step": (sized_steps, 2),
    "samples-per-step-local": (partial(sized_steps, shard_window=2, ranks_per_node=1), 2),
    "samples-per-step-shared": (partial(questions, samples_per_step=10, share_prefix=True), 1),
    "stream-pairs": (partial(stream, "pairs.jsonl", FAMILIES / "idefics3", window=8), 1),
    "stream-video": (
        partial(
            stream, "videos.jsonl", FAMILIES / "qwen2-vl", window=8, dummy_video=False, **ALL_FRAMES
        ),
        1,
    ),
    "stream-divided": (partial(stream, "shards", overlong="divide", window=16), 2),
    "family-fixed": (partial(custom_model, "fixed"), 1),
    "family-nanovlm": (partial(custom_model, "nanovlm"), 1),
}
for family in sorted(folder.name for folder in FAMILIES.iterdir()):
    CASES[f"family-{family}"] = partial(plain_family, family), 1
for family in WITH_VIDEO.split():
    earlier = ALL_FRAMES if family.startswith(("qwen2", "internvl", "llava")) else {}
    CASES[f"video-{family}"] = partial(of_family, family, "videos.jsonl", 600, earlier), 1


def loaders(case, world_size=None):
    make, ranks = CASES[case]
    ranks = world_size or ranks
    return [make(rank=rank, world_size=ranks, num_workers=0) for rank in range(ranks)]


def saved(release, case):
    return json.loads((STORED / release / "states" / f"{case}.json").read_text())


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("release", RELEASES)
def test_a_stored_state_resumes_with_the_same_batches_on_every_rank(release, case):
    config = FAMILIES / case.partition("-")[2] / "config.json"
    if config.exists():
        model_type = json.loads(config.read_text())["model_type"]
        if model_type not in transformers.CONFIG_MAPPING:
            pytest.skip(f"this transformers has no {model_type}")
    check_resuming(saved(release, case), loaders(case))


def test_a_streams_split_by_record_is_the_one_that_earlier_states_had():
    make, ranks = CASES["stream-parquet"]
    batches = [make(rank=rank, world_size=ranks, split_by="record") for rank in range(ranks)]
    check_resuming(saved("0.1.0", "stream-parquet"), batches)


@pytest.mark.parametrize("release", RELEASES)
def test_a_state_saved_after_a_change_of_world_size_resumes(release):
    stored = saved(release, "resized")
    assert len(stored["state"]["stretches"]) == 2
    check_resuming(stored, loaders("several-ranks", 2))


if __name__ == "__main__":
    folder = STORED / vlmpack.__version__ / "states"
    folder.mkdir(exist_ok=True)
    for case in (case for case in CASES if not (folder / f"{case}.json").exists()):
        for loader in (group := loaders(case)):
            loader.set_epoch(1)
        batches = 23 if case == "stream-shards" else 1 if "video" in case else BEFORE_SAVING
        store(folder / f"{case}.json", group, batches)
    for loader in (group := loaders("several-ranks", 2)):
        loader.load_state_dict(saved(vlmpack.__version__, "several-ranks")["state"])
    store(folder / "resized.json", group, 1)
