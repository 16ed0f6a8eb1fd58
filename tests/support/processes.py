"""Run scripts as real processes, on loopback."""

import os
import subprocess
import sys
import threading
from pathlib import Path

TESTS = Path(__file__).parents[1]
ROOT = TESTS.parent


def own_threads():
    """The names of vlmpack's threads in this process."""
    return [thread.name for thread in threading.enumerate() if thread.name.startswith("vlmpack")]


def environment(**more):
    paths = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": paths, "GLOO_SOCKET_IFNAME": "lo"} | more


def python(*arguments, check=True, timeout=600, cwd=None, **variables):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=environment(**variables),
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def torchrun(processes, *arguments, **how):
    launch = ["-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return python(*launch, *loopback, *arguments, **how)
