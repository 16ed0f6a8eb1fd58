"""The `vlmpack` command, killed without warning when it logs the step in KILL_AT."""

import os
import signal

from vlmpack import cli
from vlmpack.integrations.finetune.progress import ProgressLines


def on_log(self, args, state, control, logs, **_):
    if state.global_step == int(os.environ["KILL_AT"]):
        os.kill(os.getpid(), signal.SIGKILL)


ProgressLines.on_log = on_log
cli.main()
