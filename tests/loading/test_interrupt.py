"""Ctrl-C while a read hangs."""

import signal
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from support.data import image_bytes, llava_record, write_jsonl
from support.processes import environment

from vlmpack import threads
from vlmpack.errors import Stopped


class Stalling(BaseHTTPRequestHandler):
    """Serves an image until /stall is asked for, and nothing after that."""

    def do_GET(self):
        if self.server.stalls:
            self.server.reached.set()
            self.server.finished.wait()
            return
        self.server.stalls = self.path == "/stall"
        self.send_response(200)
        self.end_headers()
        self.wfile.write(image_bytes(0))

    def log_message(self, *args):
        pass


@pytest.mark.parametrize("kind", ["loader", "stream", "load"])
def test_ctrl_c_ends_the_process_while_an_image_read_hangs(tmp_path, kind):
    with ThreadingHTTPServer(("127.0.0.1", 0), Stalling) as server:
        server.stalls, server.reached, server.finished = False, threading.Event(), threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        records = [llava_record(f"<image>\n{n}?", image=f"{url}/{n}.png") for n in range(20)]
        script = Path(__file__).with_name("job_stalled.py")
        job = subprocess.Popen(
            [sys.executable, script, write_jsonl(tmp_path / "a.jsonl", records), url, kind],
            env=environment(no_proxy="127.0.0.1"),
            stderr=subprocess.PIPE,
            text=True,
        )
        try:
            while not server.reached.wait(0.1):
                assert job.poll() is None, job.stderr.read()
            job.send_signal(signal.SIGINT)
            errors = job.communicate(timeout=50)[1]  # the read itself would time out after 60
        finally:
            job.kill()
            server.finished.set()
            server.shutdown()
    assert job.returncode == -signal.SIGINT, errors
    assert errors.rstrip().endswith("KeyboardInterrupt")


def test_a_pool_waits_for_a_thread_that_computes_and_leaves_one_that_hangs():
    started, released = threading.Barrier(3), threading.Event()

    def compute():
        started.wait()
        until = time.monotonic() + 1.2  # longer than an idle thread is waited for
        while time.monotonic() < until:
            pass

    def hang():
        started.wait()
        released.wait()
        threads.pause()

    with threads.ThreadPool(2, "test") as pool:
        computing, hanging, queued = map(pool.submit, (compute, hang, compute))
        started.wait()
    assert computing.done()
    assert not hanging.done()
    released.set()
    assert {type(hanging.exception()), type(queued.exception())} == {Stopped}
