"""`vlmpack train`, on tiny models that are saved as users' are."""

import json
import re
import shlex
import signal
from pathlib import Path

import peft
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file
from support import pairs, tiny
from support.data import llava_record, write_jsonl, write_llava
from support.processes import python, torchrun

from vlmpack.integrations.finetune import model as models
from vlmpack.integrations.finetune.options import LoraOptions, ModelOptions

SHORT = ["--max-steps", 6, "--learning-rate", 0.01]
PAIRS = [{"prompt": f"Is it {n}?", "chosen": "red", "rejected": "blue"} for n in range(8)]
needs_dpo = pytest.mark.skipif(not pairs.HAS_TRAINER, reason="DPOTrainer needs TRL 1")


@pytest.fixture
def start(tmp_path, monkeypatch):
    """The words that most runs begin with."""
    monkeypatch.chdir(tmp_path)
    return ["train", write_llava(tmp_path, 40), "--model", tiny.folder("idefics3")]


@pytest.fixture
def train(command_line):
    def run(*words):
        status, printed, errors = command_line(*words, "--json")
        assert status == 0, errors
        return json.loads(printed), errors

    return run


def adapter(folder):
    return load_file(Path(folder, "adapter_model.safetensors"))


def config(folder="trainer_output"):
    return torch.load(Path(folder, "training_args.bin"), weights_only=False)


def test_with_no_option_it_saves_a_lora_that_stock_libraries_load(start, train):
    figures, said = train(*start)
    assert (figures["method"], figures["samples"] + figures["held_out"]) == ("sft", 40)
    assert figures["held_out"] > 0 and figures["steps"] == 3 * 5  # as TRL, with 8 in a step
    first, *_, last = figures["eval_losses"].values()
    assert last < first
    assert re.search(r"step 7 of 15: loss \d.*\d:\d\d left", said) and "warning" not in said
    assert all(".text_model." in name for name in adapter("trainer_output"))

    processor = transformers.AutoProcessor.from_pretrained("trainer_output")
    base = transformers.AutoModelForImageTextToText.from_pretrained(start[-1])
    question = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What?"}]}]
    text = processor.apply_chat_template(question, add_generation_prompt=True)
    inputs = processor(text=text, images=[Image.new("RGB", (40, 30))], return_tensors="pt")
    before = base(**inputs).logits
    by_peft = peft.PeftModel.from_pretrained(base, "trainer_output")(**inputs).logits
    direct = transformers.AutoModelForImageTextToText.from_pretrained("trainer_output")
    assert not torch.allclose(by_peft, before, atol=1e-4)
    torch.testing.assert_close(direct(**inputs).logits, by_peft)


def test_after_a_kill_the_same_command_ends_as_an_unbroken_run(start, train):
    words = [*start, *SHORT, "--save-steps", 2]
    job = Path(__file__).with_name("job_train_killed.py")
    assert python(job, *words, KILL_AT="5", check=False).returncode == -signal.SIGKILL
    resumed, said = train(*words)
    assert "Going on from trainer_output/checkpoint-4" in said and "step 4 of" not in said
    whole, _ = train(*words, "--output-dir", "whole")
    torch.testing.assert_close(adapter("trainer_output"), adapter("whole"))
    assert resumed["eval_losses"] == pytest.approx(whole["eval_losses"])
    assert train(*words)[0] == resumed  # a finished run has nothing left to do
    torch.testing.assert_close(adapter("trainer_output"), adapter("whole"))


def test_two_processes_train_as_one_with_twice_the_batch(start, train):
    words = [*start, *SHORT, "--optim", "sgd", "--per-device-train-batch-size"]
    done = torchrun(2, "-m", "vlmpack", *words, 4, "--output-dir", "two", "--json")
    one, _ = train(*words, 8)
    assert json.loads(done.stdout)["eval_losses"] == pytest.approx(one["eval_losses"], rel=1e-4)
    assert done.stderr.count("step 6 of 6: loss") == 1
    torch.testing.assert_close(adapter("two"), adapter("trainer_output"))


def test_another_run_s_folder_is_neither_resumed_nor_overwritten(start, train, command_line):
    train(*start, "--max-steps", 1)
    status, _, said = command_line(*start, "--max-steps", 2, "--lora-alpha", 8)
    assert status == 2 and "lora_alpha (32 against 8)" in said
    assert train(*start, "--max-steps", 2, "--lora-alpha", 32)[0]["steps"] == 2
    for words in (["--output-dir", start[-1]], ["--resume_from_checkpoint", "false"]):
        status, _, said = command_line(*start, *words)
        assert status == 2 and "would be overwritten" in said


def test_a_file_gives_options_by_trl_s_and_peft_s_names_and_flags_override_it(start, train):
    Path("run.yaml").write_text(
        f"model_name_or_path: {start[-1]}\ndata: {start[1]}\nlearning_rate: 1e-3\nmax_steps: 1\n"
        "r: 4\neval_strategy: no\nweight_decay: 0.5\ntiling: false\n"
    )
    more = ["--weight_decay", 0.25, "--lora_target_modules", "q_proj", "v_proj", "--use_rslora"]
    figures, _ = train("train", "run.yaml", *more, "--shuffle", "false", "--adam-beta1=0.8")
    args = config()
    assert (args.learning_rate, args.weight_decay, args.adam_beta1) == (1e-3, 0.25, 0.8)
    assert (figures["samples"], figures["held_out"]) == (40, 0)
    lora = peft.LoraConfig.from_pretrained("trainer_output")
    assert (lora.r, lora.use_rslora) == (4, True)
    assert all(re.search(r"text_model.*[qv]_proj", name) for name in adapter("trainer_output"))
    saved = transformers.AutoProcessor.from_pretrained("trainer_output")
    assert not saved.image_processor.do_image_splitting


def test_without_a_lora_all_but_the_tower_is_trained(start, train):
    other = write_jsonl(Path("val.jsonl"), [llava_record("Is this one new?")])
    figures, _ = train(*start, *SHORT, "--use_peft", "false", "--eval-data", other)
    assert (figures["samples"], figures["held_out"]) == (40, 1)
    before, after = (
        transformers.AutoModelForImageTextToText.from_pretrained(folder).state_dict()
        for folder in (start[-1], "trainer_output")
    )
    for name, weight in before.items():
        assert torch.equal(weight, after[name]) == ("vision_model" in name or "connector" in name)


def test_max_length_bounds_a_sample_and_leaves_the_batch_size_in_samples(start, train):
    lines = [llava_record(f"Is it {n}?") for n in range(16)] + [llava_record("Why? " * 200)]
    start[1] = write_jsonl(Path("long.jsonl"), lines)
    figures, said = train(*start, "--max_length", 128, "--num-train-epochs", 1)
    assert figures["steps"] == 2 and "Left out 1 of 17" in said


@needs_dpo
@pytest.mark.parametrize("lora", ["--use-peft", "--no-use-peft"])
def test_pairs_are_trained_by_dpo(start, train, lora):
    start[1] = write_jsonl(Path("pairs.jsonl"), PAIRS)
    figures, _ = train(*start, *SHORT, lora, "--beta", 0.5, "--eval-size", 2)
    first, *_, last = figures["eval_losses"].values()
    assert (figures["method"], config().beta) == ("dpo", 0.5)
    assert last < first == pytest.approx(0.6931, abs=1e-4)


@needs_dpo
def test_data_that_is_partly_pairs_needs_a_choice(start, train, command_line):
    start[1] = write_jsonl(Path("mixed.jsonl"), [*PAIRS, llava_record("Hello?")])
    status, _, said = command_line(*start)
    assert status == 2 and "8 of 9 samples are preference pairs" in said
    for method, samples in (("dpo", 8), ("sft", 1)):
        figures, _ = train(*start, "--method", method, "--max-steps", 1, "--output-dir", method)
        assert figures["samples"] == samples


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--lerning_rate 1", "Did you mean 'learning_rate'"),
        ("--weight-decay much", "weight_decay cannot be 'much'"),
        ("--beta 0.1", "This run is SFT, which has no beta"),
        ("--no-use-peft --lora-r 4", "lora_r would go unused"),
        ("--lora-target-modules none_such", "target.modules"),
        ("--method dpo", "DPO needs preference pairs"),
        ("--eval-data train.jsonl", "allow.overlap"),
        ("--learning-rate 1e30 --optim sgd --max_grad_norm 0", "The loss is nan"),
    ],
)
def test_what_cannot_work_is_refused_by_name(start, command_line, words, message):
    status, _, said = command_line(*start, *words.split())
    assert status == 2 and re.search(message, said), said


@pytest.mark.parametrize("more", [[], ["--overlong", "cut"]])
def test_the_report_ends_with_a_command_that_runs(start, train, command_line, more):
    lines = [llava_record("Tell me. " * 9, f"answer {n}") for n in range(12)]
    source = write_jsonl(Path("it's.jsonl"), [*lines, llava_record("Why? " * 400)])
    flags = ["--max-tokens", 256, "--grad-accum", 2, "--system", "Be brief.", "--text-only"]
    status, printed, _ = command_line("report", source, "--model", start[-1], *flags, *more)
    program, *words = shlex.split(printed.splitlines()[-1])
    assert (status, program) == (0, "vlmpack") and {"--share-prefix", "Be brief."} < set(words)
    assert "--share-prefix" in Path("report.html").read_text().rpartition("<section")[2]
    figures, _ = train(*words, "--num-train-epochs", 1)
    assert (figures["steps"], config().gradient_accumulation_steps) == (1, 2)


@pytest.mark.parametrize("family", tiny.FAMILIES + tiny.AUDIO_FAMILIES)
def test_a_lora_reaches_every_family_s_language_model_and_no_tower(family):
    model = models.load_model(ModelOptions(model=str(tiny.folder(family))), bf16=True)
    own = set(models.find_decoder(model).modules())
    adapted = peft.get_peft_model(model, models.lora_config(model, LoraOptions()))
    layers = [each for each in adapted.modules() if isinstance(each, peft.tuners.lora.LoraLayer)]
    assert layers and all(layer.get_base_layer() in own for layer in layers)
    types = {
        weight.requires_grad: weight.dtype for weight in models.find_decoder(model).parameters()
    }
    assert types[True] == torch.float32 and model.dtype == torch.bfloat16
