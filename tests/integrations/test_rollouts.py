import runpy
import sys
from pathlib import Path

import torch
from support.processes import ROOT, torchrun

from vlmpack.models.tiny import tiny_idefics3


def test_ranks_run_equally_many_passes_under_ddp_and_fsdp():
    done = torchrun(2, Path(__file__).with_name("job_rollouts.py"), timeout=240)
    assert done.stdout.count("all equal") == 2


def test_the_example_raises_the_reward(tmp_path, monkeypatch, capsys):
    colours = ["red", "green", "blue", "orange"]
    processor, model = tiny_idefics3([*colours, "Which colour?"])
    processor.image_processor.do_image_splitting = False
    processor.save_pretrained(tmp_path)
    model.save_pretrained(tmp_path)
    monkeypatch.setattr(sys, "argv", ["train_rollouts.py", str(tmp_path), "25"])
    adam = torch.optim.AdamW  # random weights need larger steps than trained ones
    monkeypatch.setattr(torch.optim, "AdamW", lambda weights, _: adam(weights, 1e-2))
    with torch.random.fork_rng():
        torch.manual_seed(0)
        runpy.run_path(str(ROOT / "examples" / "train_rollouts.py"))
    rewards = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert len(rewards) == 25 and sum(rewards[-5:]) / 5 > sum(rewards[:5]) / 5 + 0.2, rewards
