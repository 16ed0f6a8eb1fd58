"""vlmpack's GRPOTrainer and RLOOTrainer beside TRL's, in scripts that differ only in the import."""

import json
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from random import Random

import datasets
import peft
import pytest
import torch
import transformers
import trl
from support import rl
from support.processes import torchrun
from support.training import OFFLINE

import vlmpack

supported = pytest.mark.skipif(not rl.IS_SUPPORTED, reason="another version of TRL")
newest = pytest.mark.skipif(rl.VERSION != "1.21", reason="it needs TRL 1.21")
# No bias towards the stop token would leave every completion of a random model equally long.
SAMPLED = {"bases": (), "generation_kwargs": {"sequence_bias": [[[2], 4.0]]}}


@pytest.mark.parametrize("name", ["GRPOTrainer", "RLOOTrainer"])
def test_another_version_of_trl_is_refused(name, monkeypatch):
    kind = getattr(vlmpack, name)
    if rl.IS_SUPPORTED:
        monkeypatch.setattr(trl, "__version__", "1.210.0")
    with pytest.raises(vlmpack.SettingsError, match=rf"1\.14 or 1\.21.*is {trl.__version__}"):
        kind("no model is loaded", rl.reward)


@supported
@pytest.mark.parametrize("case", rl.CASES)
def test_losses_updates_and_logs_are_trl_s_in_no_larger_passes(case, tmp_path):
    theirs, ours = rl.both(tmp_path, **rl.CASES[case])
    rl.check_same(theirs, ours)
    assert max(map(torch.Size.numel, ours.passes)) <= max(map(torch.Size.numel, theirs.passes))
    assert ours.tokens < (0.9 if case == "off policy" else 0.65) * theirs.tokens
    if case.endswith("again") and "clip_ratio/region_mean" in theirs.logs[1]:
        assert theirs.logs[1]["clip_ratio/region_mean"] > 0
    if case == "tools":
        assert theirs.logs[0]["tools/call_frequency"] > 0.5


@supported
def test_a_masked_completion_may_hold_a_tool_s_image(tmp_path):
    """TRL itself fails on that, so the step is compared with one that has a single micro-batch."""
    how = rl.CASES["tools"] | {"mask_truncated_completions": True, "max_steps": 1}
    ours = rl.run(vlmpack, tmp_path, **how)
    how |= {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 1}
    whole = rl.run(vlmpack, tmp_path, **how)
    assert ours.logs[0]["grad_norm"] > 0 and ours.logs[0]["completions/clipped_ratio"] > 0
    torch.testing.assert_close(ours.updates, whole.updates, rtol=1e-3, atol=1e-6)


@supported
def test_two_processes_train_as_trl_s_do(tmp_path):
    torchrun(2, Path(__file__).with_name("job_grpo.py"), tmp_path, **OFFLINE)
    for rank in range(2):
        outcomes = torch.load(tmp_path / f"{rank}.pt", weights_only=False)
        assert len(outcomes) > len(rl.LOSS_TYPES)
        for case, (theirs, ours) in outcomes.items():
            print(case)
            rl.check_same(theirs, ours)
            assert ours.tokens < theirs.tokens or "uneven" in case


@supported
@pytest.mark.parametrize("family", ["smolvlm2", "qwen2.5-vl", "llava", "gemma3", "qwen3.5"])
def test_sampling_gives_trl_s_completions(family, tmp_path):
    theirs, ours = rl.both(tmp_path, family=family, beta=0.1, **SAMPLED)
    rl.check_same(theirs, ours)
    assert ours.logs[0]["completions/min_length"] < ours.logs[0]["completions/max_length"]
    assert ours.tokens < 0.65 * theirs.tokens


@supported
@pytest.mark.parametrize(("method", "tower"), [("GRPO", "lora"), ("RLOO", "frozen"), ("GRPO", "")])
def test_an_image_is_processed_once_and_a_frozen_tower_runs_on_it_once(
    method, tower, tmp_path, monkeypatch
):
    counts = Counter()

    def count(kind, name, size):
        def counted(self, *given, **keywords):
            counts[name] += size(*given, **keywords)
            return stock(self, *given, **keywords)

        stock = getattr(kind, name)
        monkeypatch.setattr(kind, name, counted)

    class Counting(transformers.TrainerCallback):
        def on_train_begin(self, *_, processing_class, model, **__):
            owner = next(each for each in model.modules() if hasattr(each, "vision_model"))
            if tower == "frozen":  # and the reference is another model
                owner.vision_model.requires_grad_(False)
                owner.connector.requires_grad_(False)
            images = transformers.image_utils.make_flat_list_of_images
            count(
                type(processing_class.image_processor), "preprocess", lambda x, **_: len(images(x))
            )
            count(type(owner.vision_model), "forward", lambda pixel_values, **_: len(pixel_values))

    how = {"beta": 0.1, "num_iterations": 2, "keywords": {"callbacks": [Counting()]}}
    rl.run(
        vlmpack,
        tmp_path,
        family="idefics3-untiled",
        method=method,
        lora=tower == "lora",
        **how,
        **SAMPLED,
    )
    # Two images, in generation, the old and the reference pass, and two steps.
    assert counts == {"preprocess": 2, "forward": 2 if tower else 2 * 5}


@supported
def test_with_one_rollout_a_batch_the_room_of_a_longest_completion_is_used(tmp_path):
    how = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8}
    theirs, ours = rl.both(tmp_path, max_completion_length=20, **how)
    rl.check_same(theirs, ours)
    widest = max(shape[1] for shape in theirs.passes)
    assert ours.tokens < 0.4 * theirs.tokens
    assert max(map(torch.Size.numel, ours.passes)) <= widest - rl.LONGEST + 20
    wide = rl.run(vlmpack, tmp_path, keywords={"max_tokens": 512}, **how)
    rl.check_same(theirs, wide)
    assert len(wide.passes) == 2


@supported
@pytest.mark.parametrize("family", ["idefics3", "llava"])  # which is saved under other names
def test_a_resumed_run_ends_as_an_unbroken_one(family, tmp_path):
    how = {"family": family, "max_steps": 3, "save_strategy": "steps", "save_steps": 1, **SAMPLED}
    whole = rl.run(vlmpack, tmp_path, **how)
    resumed = rl.run(vlmpack, tmp_path, resume="checkpoint-1", **how)
    assert len(resumed.passes) < len(whole.passes)
    torch.testing.assert_close(resumed.updates, whole.updates)


@supported
def test_a_subclass_s_own_loss_gets_trl_s_micro_batches(tmp_path):
    class Squared:
        def compute_loss(self, model, inputs, **keywords):
            return (1 + super().compute_loss(model, inputs, **keywords)) ** 2

    theirs, ours = rl.both(tmp_path, bases=(Squared, rl.Scripted))
    rl.check_same(theirs, ours)
    assert "compute_loss" in ours.said and len(ours.passes) == len(theirs.passes)


@supported
def test_a_model_that_cannot_be_packed_is_trained_by_trl(tmp_path):
    def how():
        tuning = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
        return {"family": "text", "images": (0,), "keywords": {"peft_config": tuning}}

    theirs, ours = (rl.run(library, tmp_path, **how()) for library in (trl, vlmpack))
    rl.check_same(theirs, ours)
    assert "TRL's own batches" in ours.said and ours.passes == theirs.passes


@supported
def test_a_column_of_videos_that_trl_would_pass_over_is_refused(tmp_path):
    data = rl.prompts((0,)).add_column("video", ["clip.mp4"] * 8)
    with pytest.raises(vlmpack.DataError, match="has videos"):
        rl.run(vlmpack, tmp_path, family="qwen2-vl", keywords={"train_dataset": data})


@newest
def test_images_in_messages_and_streamed_prompts(tmp_path):
    def rows():
        for n in range(4):
            rl.picture(n).save(path := tmp_path / f"{n}.png")
            parts = [{"type": "image", "image": str(path)}, {"type": "text", "text": "What?"}]
            yield {"prompt": [{"role": "user", "content": parts}], "answer": n}

    stream = datasets.Dataset.from_list(
        list(rows()), on_mixed_types="use_json"
    ).to_iterable_dataset()
    rl.check_same(*rl.both(tmp_path, keywords={"train_dataset": stream}, **SAMPLED))


@newest
def test_a_rollout_function_has_the_real_processor_and_its_mask_is_kept(tmp_path):
    def rollouts(prompts, trainer):
        how = {"tokenize": True, "return_dict": True, "add_generation_prompt": True}
        found = trainer.processing_class.apply_chat_template(prompts, **how)
        assert "pixel_values" in found
        answers = [[100 + at % 3, 101, 102 + at, 2] for at in range(len(prompts))]
        masks = [[1, at % 2, 1, 1] for at in range(len(prompts))]
        return {
            "prompt_ids": found["input_ids"],
            "completion_ids": answers,
            "logprobs": None,
            "env_mask": masks,
        }

    rl.check_same(*rl.both(tmp_path, keywords={"rollout_func": rollouts}, beta=0.1))


class Vllm(BaseHTTPRequestHandler):
    """As much of vLLM's server as TRL uses for a LoRA. It keeps the requests."""

    def do_GET(self):
        model = {"logprobs_mode": "processed_logprobs", "return_sampling_mask": True}
        self.reply({"data": [{"id": "m"}], "vllm_config": {"model_config": model}})

    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        if "messages" in asked:
            self.server.requests.append(json.dumps(asked))
            return self.reply({"features": {"mm_placeholders": {"image": [{}]}}})
        if "token_ids" not in asked:
            return self.reply({"success": True})
        self.server.requests.append(json.dumps(asked | {"request_id": ""}))
        random, choices = Random(sum(asked["token_ids"])), []
        usual = -1.2 if asked["sampling_params"]["top_k"] else -5.5
        for _ in range(asked["sampling_params"]["n"]):
            ids = [*random.choices([100, 101], k=random.randint(1, 4)), 2]
            top = [{"token": f"token_id:{each}", "logprob": usual} for each in ids]
            logprobs = {"content": [each | {"top_logprobs": [each]} for each in top]}
            masks = [[2, 100, 101, 102][: random.randint(3, 4)] for _ in ids]
            choices.append({"token_ids": ids, "logprobs": logprobs, "sampling_mask": masks})
        return self.reply({"choices": choices})

    def reply(self, body):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@newest
@pytest.mark.parametrize("top_k", [0, 4])
def test_vllm_gets_trl_s_requests_and_its_samples_are_scored_alike(top_k, tmp_path, monkeypatch):
    from trl.generation import vllm_client, vllm_generation
    from trl.trainer import grpo_trainer

    for module in (vllm_client, vllm_generation, grpo_trainer):
        monkeypatch.setattr(module, "is_vllm_available", lambda **_: True)
    monkeypatch.setattr(vllm_generation, "select_adapter_sync", lambda *_, **__: True)
    outcomes, requests = [], []
    with ThreadingHTTPServer(("127.0.0.1", 0), Vllm) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        how = {
            "use_vllm": True,
            "vllm_mode": "server",
            "vllm_server_base_url": f"http://127.0.0.1:{server.server_port}",
            "vllm_server_timeout": 1,
            "vllm_importance_sampling_mode": "token_truncate",
            "top_k": top_k,
        }
        for library in (trl, vlmpack):
            server.requests = []
            outcomes.append(
                rl.run(library, tmp_path, family="qwen2-vl", lora=True, beta=0.1, bases=(), **how)
            )
            requests.append(sorted(server.requests))
        server.shutdown()
    assert requests[0] == requests[1] and len(requests[0]) == 8
    rl.check_same(*outcomes)
    assert outcomes[1].tokens < 0.65 * outcomes[0].tokens
