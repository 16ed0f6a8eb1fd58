"""A layout function that logs each shard's measuring, and misbehaves when a file tells it to."""

import os
import signal
import time
import traceback
from pathlib import Path


def logged(record):
    folder = Path(record["folder"])
    # A load also reads some records again, to see whether this function has changed.
    is_check = any(frame.f_code.co_name == "outdated" for frame, _ in traceback.walk_stack(None))
    if record["first"] and not is_check:
        with (folder / "measured.log").open("a") as log:
            log.write(f"{record['shard']}\n")
        if (order := folder / f"kill-{record['shard']}").exists():
            order.unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        for _ in range(1200):
            if not (folder / f"hold-{record['shard']}").exists():
                break
            time.sleep(0.1)
    return {"images": record["images"], "texts": record["texts"]}
