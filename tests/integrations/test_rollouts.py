from pathlib import Path

from support.processes import torchrun


def test_ranks_run_equally_many_passes_under_ddp_and_fsdp():
    done = torchrun(2, Path(__file__).with_name("job_rollouts.py"), timeout=240)
    assert done.stdout.count("all equal") == 2
