"""Repeat FastChat's split bug on real processes, and audit it beside vlmpack's split.

    python examples/split_bug.py --out split-bug

1,000 documents, 10% of them for evaluation, 5 epochs. It needs no download and no GPU.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import vlmpack

DOCUMENTS, EVAL_SIZE, EPOCHS, BATCH_SIZE = 1000, 100, 5, 15
CHAT_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}"


def unseeded(recorder):
    """Every process draws a split of its own, then takes a share of it."""
    import numpy as np
    from torch.utils.data import DataLoader, DistributedSampler

    order = np.random.default_rng().permutation(DOCUMENTS)  # the bug: no seed
    train, held_out = order[EVAL_SIZE:], order[:EVAL_SIZE]
    sampler = DistributedSampler(train)
    eval_sampler = DistributedSampler(held_out, shuffle=False)
    for epoch in range(EPOCHS):
        sampler.set_epoch(epoch)
        for step, ids in enumerate(DataLoader(train, BATCH_SIZE, sampler=sampler)):
            recorder.record(ids, epoch=epoch, step=step)
        for ids in DataLoader(held_out, BATCH_SIZE, sampler=eval_sampler):
            recorder.record(ids, epoch=epoch, split="eval")


def with_vlmpack(recorder):
    from vlmpack.models.tiny import tiny_tokenizer

    documents = [
        {
            "conversations": [
                {"from": "human", "value": f"What is in document {number}?"},
                {"from": "gpt", "value": "Some words. " * (1 + number % 7)},
            ]
        }
        for number in range(DOCUMENTS)
    ]
    words = ["user: What is in document? assistant: Some words."]
    tokenizer = tiny_tokenizer(words, ["<end>"], chat_template=CHAT_TEMPLATE)
    train, held_out = vlmpack.load(documents, tokenizer).split(eval_size=EVAL_SIZE)
    loader = vlmpack.Loader(train, max_tokens=512)
    eval_loader = vlmpack.Loader(held_out, max_tokens=512)
    for batch in recorder.watch(loader.epochs(EPOCHS)):
        # A training step goes here.
        if batch.ends_epoch:
            for _ in recorder.watch(eval_loader):
                pass


LOOPS = {"unseeded": unseeded, "vlmpack": with_vlmpack}


def run_rank(out):
    import torch.distributed as dist

    dist.init_process_group("gloo")
    for name, loop in LOOPS.items():
        with vlmpack.Recorder(out / f"{name}-{dist.get_world_size()}") as recorder:
            loop(recorder)
    dist.barrier()
    dist.destroy_process_group()


def launch(processes, out):
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    interface = "lo0" if sys.platform == "darwin" else "lo"
    variables = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": interface, **os.environ}
    script = [__file__, "--as-rank", "--out", str(out)]
    subprocess.run([*torchrun, *loopback, *script], env=variables, check=True)


def table_row(name, processes, out):
    from vlmpack.report.audit_plot import plot_audit

    audit = vlmpack.audit_logs(out / f"{name}-{processes}")
    plot_audit(audit, out / f"{name}-{processes}.png")
    (training,), (evaluation,) = audit.training, audit.evaluation
    # A document that no rank trained or evaluated on is in no log.
    times_seen = training.times_seen | {0: DOCUMENTS - training.distinct}
    scatter = ", ".join(f"{times}: {count}" for times, count in sorted(times_seen.items()) if count)
    faults = ", ".join(dict.fromkeys(fault.kind for fault in audit.faults)) or "none"
    leak = f"{training.also_evaluated} of {evaluation.distinct}"
    return f"| {name} | {processes} | {scatter} | {leak} | {faults} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, help="a new folder for the logs and pictures")
    parser.add_argument("--processes", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    out = flags.out or Path(tempfile.mkdtemp(prefix="split-bug-"))
    if flags.as_rank:
        run_rank(out)
        return
    if any(out.glob("*/*.jsonl")):
        parser.error(f"{out} holds the logs of an earlier job. Give a new folder.")
    sizes = sorted(set(flags.processes))
    for processes in sizes:
        launch(processes, out)
    print("| split | processes | times seen: documents | eval documents trained on | faults |")
    print("| --- | --- | --- | --- | --- |")
    for name in LOOPS:
        for processes in sizes:
            print(table_row(name, processes, out))
    print(f"\nThe logs and pictures are in {out}. Try: vlmpack audit {out}/unseeded-{sizes[-1]}")


if __name__ == "__main__":
    main()
