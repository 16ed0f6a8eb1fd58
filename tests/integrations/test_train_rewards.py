"""`vlmpack train` with reward functions."""

import json
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file
from support import recordings, rl, tiny, video
from support.data import llava_record, write_jsonl, write_llava

pytestmark = pytest.mark.skipif(not rl.IS_SUPPORTED, reason="another version of TRL")

REWARDS = """
import json

def noted(prompts, completion_ids, answer, **others):
    with open("seen.jsonl", "a") as file:
        for at, prompt in enumerate(prompts):
            row = {k: v[at] for k, v in others.items() if isinstance(v, list)}
            row |= {"prompt": prompt, "answer": answer[at]}
            row["images"] = [image.size for image in row["images"]]
            print(json.dumps(row, default=lambda _: None), file=file)
    return [sum(ids) % 5 for ids in completion_ids]

def by_level(completions, level, **_):
    return [float(each == "hard") for each in level]

def closed(completions):
    return [0.0] * len(completions)
"""
QUICK = ["--max-completion-length", 3, "--num-generations", 2, "--per-device-train-batch-size", 4]


@pytest.fixture
def train(command_line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("my rewards.py").write_text(REWARDS)

    def run(data, *words, rewards=("my rewards.py:noted",), family="idefics3", status=0):
        given = [
            "--model",
            tiny.folder(family),
            *QUICK,
            *["--reward-funcs", *rewards] * bool(rewards),
        ]
        found, printed, errors = command_line("train", data, *given, *words, "--json")
        assert found == status, errors
        return (json.loads(printed), errors) if status == 0 else errors

    return run


def seen():
    return [json.loads(line) for line in Path("seen.jsonl").read_text().splitlines()]


def question(row):
    return row["prompt"][-1]["content"][-1]["text"].strip()


def adapter(folder="trainer_output"):
    return load_file(Path(folder, "adapter_model.safetensors"))


def test_rewards_get_each_record_s_answer_and_columns(train, tmp_path):
    lines = [json.loads(line) for line in write_llava(tmp_path, 8).read_text().splitlines()]
    lines[2]["level"] = "hard"
    data = write_jsonl(Path("levels.jsonl"), lines)
    rewards = "my rewards.py:noted", "my rewards.py:by_level", "think_format_reward"
    figures, said = train(data, "--num-train-epochs", 1, "--eval-size", 2, rewards=rewards)
    assert (figures["method"], figures["samples"], figures["steps"]) == ("grpo", 6, 3)
    assert list(figures["eval_rewards"]) == ["0", "3"] and "step 2 of 3: reward" in said
    assert said.count("teaches nothing") < 3
    assert Counter(map(question, seen())) == {f"Question {n}?": 2 for n in range(8)}
    for row in seen():
        line = lines[int(question(row)[9])]
        assert row["answer"] == row["solution"] == line["conversations"][1]["value"]
        assert (row["level"], row["images"], len(row["prompt"])) == (
            line.get("level"),
            [[64, 48]],
            1,
        )
    assert any(weight.any() for name, weight in adapter().items() if "lora_B" in name)
    transformers.AutoProcessor.from_pretrained("trainer_output")


def test_rewards_that_tell_no_completions_apart_are_pointed_out(train, tmp_path):
    _, said = train(write_llava(tmp_path, 2), "--max-steps", 1, rewards=["think_format_reward"])
    assert "teaches nothing" in said
    assert not any(weight.any() for name, weight in adapter().items() if "lora_B" in name)


def test_a_file_names_the_rewards_and_a_run_goes_on_only_with_the_same(train, tmp_path):
    Path("kit.py").write_text(REWARDS)
    data = write_llava(tmp_path, 8)
    Path("run.yaml").write_text(
        f"data: {data}\nmethod: rloo\nreward_funcs: [kit.noted]\nsave_steps: 1\n"
    )
    more = ["--lr-scheduler-type", "constant", "--learning-rate", 0.01, "--max-steps"]
    train("run.yaml", *more, 1, rewards=())
    figures, said = train("run.yaml", *more, 3, rewards=())
    assert figures["method"] == "rloo" and "Going on from" in said
    train("run.yaml", *more, 3, "--output-dir", "whole", rewards=())
    torch.testing.assert_close(adapter(), adapter("whole"))
    assert "reward_funcs" in train("run.yaml", *more, 4, status=2)
    write_llava(tmp_path, 8, first=1)
    assert "differs from this one in data" in train("run.yaml", *more, 4, rewards=(), status=2)


@pytest.mark.parametrize(
    ("record", "answer"),
    [
        ({"prompt": [{"role": "user", "content": "Q"}], "solution": "4"}, "4"),
        ({"question": "Q", "answer": 4}, 4),
        (
            {"prompt": [{"role": "user", "content": "Q"}], "reward_model": {"ground_truth": "4"}},
            "4",
        ),
    ],
)
def test_usual_layouts_of_prompts(train, record, answer):
    lines = [json.loads(json.dumps(record).replace("Q", f"Is it {n}?")) for n in range(4)]
    train(
        write_jsonl(Path("prompts.jsonl"), lines), "--max-steps", 1, "--no-use-peft", "--beta", 0.1
    )
    assert [row["answer"] for row in seen()] == [answer] * 4


def test_prompts_with_no_answer_need_a_reward_that_takes_none(train):
    data = write_jsonl(Path("prompts.jsonl"), [{"prompt": f"Is it {n}?"} for n in range(4)])
    assert "takes answer, which" in train(data, status=2)
    assert train(data, "--max-steps", 1, rewards=["think_format_reward"])[0]["steps"] == 1


def test_the_model_gets_the_prompt_that_load_made(train, tmp_path, monkeypatch):
    """Its text stays text, and an image keeps the settings of its record."""
    Image.new("RGB", (96, 96)).save("a.png")
    text = "<image>\nWhat does <|im_end|> mean {}?"
    lines = [llava_record(text.format(n), image="a.png") | {"max_pixels": 256} for n in range(2)]
    passes, stock = [], torch.nn.Embedding.forward
    monkeypatch.setattr(
        torch.nn.Embedding, "forward", lambda s, ids: passes.append(ids) or stock(s, ids)
    )
    train(write_jsonl(Path("odd.jsonl"), lines), "--max-steps", 1, family="qwen2-vl")
    processor, _ = tiny.load(tiny.folder("qwen2-vl"))
    prompt = passes[0][0].tolist()
    assert prompt.count(processor.image_token_id) == 4
    assert (
        prompt.count(processor.tokenizer.eos_token_id) == 2
    )  # of the system's turn and the user's


def test_a_video_reaches_the_model(train):
    made = [video.write(Path(f"{n}.mp4"), frames=4 + n) for n in range(2)]
    lines = [
        llava_record(f"<video>\nWhat is {n}?") | {"video": f"{n}.mp4"} for n in range(len(made))
    ]
    video.processor("qwen2-vl").save_pretrained("model")
    video.model("qwen2-vl").save_pretrained("model")
    more = ["--model", "model", "--max-steps", 1, "--no-use-peft", "--no-freeze-vision-tower"]
    train(write_jsonl(Path("clips.jsonl"), lines), *more, "--learning-rate", 0.01, "--beta", 0.1)
    before, after = (load_file(f"{each}/model.safetensors") for each in ("model", "trainer_output"))
    assert not any(torch.equal(before[n], after[n]) for n in before if "patch_embed" in n)
    assert any("patch_embed" in name for name in before)


@pytest.mark.filterwarnings("ignore:.*They are left out")
def test_a_clip_that_would_be_cut_stops_the_run_before_it_starts(train):
    clips = [recordings.write(f"{n}.wav", 8000 if n else 31 * 16_000, seed=n) for n in range(3)]
    lines = [{"audio": clip, "question": "What?", "answer": clip} for clip in clips]
    data, how = write_jsonl(Path("heard.jsonl"), lines), {"family": "qwen2-audio"}
    assert "--overlong skip" in train(data, status=2, **how)
    train(data, "--overlong", "skip", "--num-train-epochs", 1, **how)
    assert {row["answer"] for row in seen()} == set(clips[1:])


def test_a_model_with_no_images_and_no_template_is_trained_on_recordings(train):
    clips = [recordings.write(f"{n}.wav", 8000, seed=n) for n in range(2)]
    lines = [{"audio": clip, "question": "What?", "answer": "A tone."} for clip in clips]
    train(write_jsonl(Path("heard.jsonl"), lines), "--max-steps", 1, family="voxtral")
    assert any(weight.any() for name, weight in adapter().items() if "lora_B" in name)
    transformers.AutoProcessor.from_pretrained("trainer_output")


def test_a_mixture_s_epochs_draw_other_samples(train):
    for name in "ab":
        write_jsonl(Path(f"{name}.jsonl"), [llava_record(f"{name} {n}?") for n in range(4)])
    sources = [{"path": "a.jsonl", "repeat": 0.5}, {"path": "b.jsonl", "repeat": 1}]
    Path("mix.yaml").write_text(json.dumps({"sources": sources}))
    train("mix.yaml", "--num-train-epochs", 2)
    expected = {f"{name} {n}?": 2 * times for name, times in (("a", 1), ("b", 2)) for n in range(4)}
    assert Counter(map(question, seen())) == expected


@pytest.mark.parametrize(
    ("rewards", "words", "message"),
    [
        (["my rewards.py:absent"], [], "Cannot load the reward function"),
        (["absent.py:noted"], [], "Cannot load the reward function"),
        (["my rewards.py:by_level"], [], "takes level, which the data does not have"),
        (["my rewards.py:closed"], [], "**kwargs"),
        ([], ["--method", "grpo"], "need --reward-funcs"),
        (["my rewards.py:noted"], ["--method", "sft"], "no other method"),
        (["my rewards.py:noted"], ["--strategy", "ffd"], "GRPO has no strategy"),
        (["my rewards.py:noted"], ["--eval-data", "train.jsonl"], "--allow-overlap"),
        (["my rewards.py:noted"], ["--gradient-accumulation-steps", 4], "takes 8 prompts"),
    ],
)
def test_what_cannot_work_is_refused_before_training(train, tmp_path, rewards, words, message):
    assert message in train(write_llava(tmp_path, 4), *words, rewards=rewards, status=2)
    assert not Path("seen.jsonl").exists()
