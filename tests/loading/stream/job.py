"""Run under torchrun by test_ranks.py. Each rank writes what every scenario gave it."""

import json
import sys
import threading
import traceback
import warnings
from datetime import timedelta
from functools import partial
from itertools import islice
from pathlib import Path

import torch
import torch.distributed as dist
from support.tokenised import Counted, SelfDividing, ids_of, samples
from torch.utils.data import DataLoader

import vlmpack

HELD_AT_EXIT = []  # The job must end cleanly with a pass still open.


def in_step(batches):
    """A collective a batch, as in training: unequal counts would time out."""
    for batch in batches:
        dist.all_reduce(torch.ones(1))
        yield batch


def stream_scenarios(folder, rank):
    # Imported here, so that spawned workers need not load transformers.
    from support.data import processor, records

    from vlmpack.index import Measurer

    def stream(source, **settings):
        return vlmpack.stream(source, processor(), **{"max_tokens": 512, "window": 8} | settings)

    def facts(batches):
        return [
            {
                "ids": [i for row in batch.sample_ids for i in row],
                "step": batch.step,
                "labels": int((batch["labels"] != -100).sum()),
                "step_labels": batch.num_label_tokens,
                "has_image": "pixel_values" in batch,
            }
            for batch in batches
        ]

    def epoch(source, **settings):
        made = stream(source, grad_accum=2, **settings)
        _ = made._reading  # every rank looks at the first records, to decide how to read them
        measured, lines = [], Measurer.lines
        Measurer.lines = lambda self, group: measured.extend(group) or lines(self, group)
        try:
            batches = facts(in_step(made))
        finally:
            Measurer.lines = lines
        return {"batches": batches, "measured": len(measured)}

    def resume():
        batches = stream(folder / "uneven", window=1)
        whole, states = zip(*[(batch, batches.state_dict()) for batch in batches], strict=True)
        rests = {}
        for done in (1, len(whole) // 2, len(whole) - 1, len(whole)):
            state = [states[done - 1]]
            dist.broadcast_object_list(state, 0)
            resumed = stream(folder / "uneven", window=1)
            resumed.load_state_dict(state[0])
            rests[done] = facts(in_step(resumed))
        return {"whole": facts(whole), "rests": rests}

    def leave_early():
        batches = stream(held)
        first = facts(islice(in_step(batches), 2))
        threads = [t.name for t in threading.enumerate() if t.name.startswith("vlmpack")]
        return {"first": first, "threads": threads, "batches": facts(in_step(batches))}

    def hold_until_exit():
        HELD_AT_EXIT.append(iter(stream(held * 5)))
        return facts(islice(HELD_AT_EXIT[0], 1))

    def failing():
        yield from held[:50]
        if rank == 1:
            raise OSError("the disk is gone")
        yield from held[50:]

    def transform(image, _):
        return 1 / 0 if rank == 1 else image

    def shared_numbers():
        return {"batches": facts(in_step(stream(held, rank=rank % 2, world_size=2)))}

    held = records(60)
    return {
        "uneven shards": partial(epoch, folder / "uneven"),
        "one shard": partial(epoch, folder / "one.parquet", num_workers=0),
        "generator": partial(epoch, iter(held)),
        "two records": partial(epoch, held[:2]),
        "resume": resume,
        "leave early": leave_early,
        "shared numbers": shared_numbers,
        "source fails": lambda: facts(in_step(stream(failing()))),
        "worker fails": lambda: facts(stream(held * 5, transform=transform)),
        "one rank leaves": lambda: facts(islice(stream(held * 5), 1 if rank == 1 else None)),
        "other seed": lambda: facts(stream(held, seed=rank)),
        "other columns": lambda: facts(stream(held, columns={"system": f"preamble{rank}"})),
        "one source is short": lambda: facts(stream(iter(held[: 60 - rank]))),
        "held at exit": hold_until_exit,
        "divided already": lambda: facts(stream(iter(held[rank::3]))),
    }


def row_scenarios(rank, early):
    def packed(dataset, **settings):
        return vlmpack.ConstantLengthDataset(dataset, seq_length=64, num_of_sequences=3, **settings)

    def epochs(rows, passes=2, **settings):
        loader = DataLoader(rows, collate_fn=rows.collator(), **settings)
        found = []
        for epoch in range(passes):
            if epoch:
                next(iter(loader))  # a pass that is left early must not upset the next
            rows.set_epoch(epoch)
            batches = list(in_step(loader))
            found.append({"ids": ids_of(batches), "rows": [len(b["labels"]) for b in batches]})
        return found

    def endless():
        rows = islice(in_step(packed(held, infinite=True)), 10)
        return [i for row in rows for i in row["sample_ids"]]

    def reads():
        dataset = Counted(held)
        return {"ids": epochs(packed(dataset), 1)[0]["ids"], "read": dataset.read}

    held = samples(150)
    forked = {"num_workers": 2, "multiprocessing_context": "fork"}
    spawned = {"num_workers": 1, "multiprocessing_context": "spawn"}
    return {
        "rows: no workers": lambda: epochs(packed(held), batch_size=2),
        "rows: made before the group": lambda: epochs(early, batch_size=1, **forked),
        "rows: persistent": lambda: epochs(
            packed(SelfDividing(held)), batch_size=5, persistent_workers=True, **forked
        ),
        "rows: spawned": lambda: epochs(
            packed(Counted([{k: s[k].tolist() for k in ("input_ids", "labels")} for s in held])),
            batch_size=3,
            persistent_workers=True,
            **spawned,
        ),
        "rows: reads": reads,
        "rows: fails": lambda: epochs(packed(Counted(held, fails_at=99)), 1, **forked),
        "rows: other order": lambda: next(iter(packed(held[rank:] + held[:rank], infinite=True))),
        "rows: infinite": endless,
        "rows: other workers": lambda: epochs(packed(held), 1, num_workers=1 + (rank == 2)),
    }


def main(folder):
    warnings.simplefilter("ignore")
    early = vlmpack.ConstantLengthDataset(samples(150), seq_length=64, num_of_sequences=3)
    dist.init_process_group("gloo", timeout=timedelta(minutes=3))
    rank, results = dist.get_rank(), {}
    for name, scenario in (stream_scenarios(folder, rank) | row_scenarios(rank, early)).items():
        try:
            results[name] = scenario()
        except (vlmpack.VlmpackError, OSError, ZeroDivisionError) as error:
            results[name] = f"{type(error).__name__}: {error}"
            traceback.clear_frames(error.__traceback__)  # lets a DataLoader end its workers now
        dist.barrier()
    (folder / f"rank{rank}.json").write_text(json.dumps(results))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
