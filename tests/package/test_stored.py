"""Files that a release wrote must open, and mean the same, in every later release.

Never rewrite a folder under stored/. A release that changes a format adds its own:

    PYTHONPATH=tests python tests/package/test_stored.py
"""

import json
from itertools import islice
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from support.data import ids_in
from support.processes import python

import vlmpack

STORED = Path(__file__).with_name("stored")
INPUTS = STORED / "inputs"
RELEASES = sorted(folder.name for folder in STORED.glob("[0-9]*"))
BEFORE_SAVING = 3
PLAN = ["plan", INPUTS / "train.jsonl", "--processor", INPUTS / "processor"]
PLAN += ["--max-tokens", 400, "--world-size", 2, "--out"]


def loader(**settings):
    data = vlmpack.load(INPUTS / "train.jsonl", INPUTS / "processor")
    return vlmpack.Loader(data.split(eval_size=4, seed=1)[0], 400, seed=5, **settings)


def stream():
    return vlmpack.stream(INPUTS / "train.jsonl", INPUTS / "processor", 400, window=16, seed=5)


KINDS = {"loader": loader, "stream": stream}


def saved(release, kind):
    return json.loads((STORED / release / f"{kind}.json").read_text())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("release", RELEASES)
def test_a_stored_state_resumes_with_the_same_batches(release, kind):
    stored, batches = saved(release, kind), KINDS[kind]()
    batches.load_state_dict(stored["state"])
    assert batches.epoch == 1
    assert [batch.sample_ids for batch in batches] == stored["rest"]


@pytest.mark.parametrize("release", RELEASES)
def test_a_stored_state_resumes_on_another_world_size(release):
    stored, seen = saved(release, "loader"), []
    for rank in range(2):
        batches = loader(rank=rank, world_size=2)
        batches.load_state_dict(stored["state"])
        seen += ids_in(batches)
    assert sorted(seen) == sorted(i for batch in stored["rest"] for row in batch for i in row)


@pytest.mark.parametrize("release", RELEASES)
def test_a_stored_audit_log_gets_the_same_verdict(release):
    audit = vlmpack.audit_logs(STORED / release / "logs")
    assert audit.ok
    assert audit.training[0].times_seen == {0: 4, 2: 36}
    first_resumed = saved(release, "loader")["rest"][0][0]
    assert sorted(audit.samples_in_step(BEFORE_SAVING, 1)) == sorted(first_resumed)


@pytest.mark.parametrize("release", RELEASES)
def test_a_stored_audit_result_is_what_its_logs_still_give(release, command_line):
    _, output, _ = command_line("audit", STORED / release / "logs", "--json")
    assert json.loads(output) == saved(release, "audit")


@pytest.mark.parametrize("release", RELEASES)
def test_a_stored_plan_is_the_one_that_is_still_written(release, command_line, tmp_path):
    command_line(*PLAN, tmp_path / "plan.parquet")
    stored = pq.read_table(STORED / release / "plan.parquet")
    assert pq.read_table(tmp_path / "plan.parquet").equals(stored, check_metadata=True)


def store(folder):
    folder.mkdir()
    for kind, make in KINDS.items():
        batches = make()
        batches.set_epoch(1)
        running = iter(batches)
        list(islice(running, BEFORE_SAVING))
        stored = {"state": batches.state_dict(), "rest": [batch.sample_ids for batch in running]}
        (folder / f"{kind}.json").write_text(json.dumps(stored) + "\n")
    with vlmpack.Recorder(folder / "logs") as recorder:
        batches = loader()
        for epoch in range(2):
            batches.set_epoch(epoch)
            list(recorder.watch(batches))
    python("-m", "vlmpack", *PLAN, folder / "plan.parquet")
    result = python("-m", "vlmpack", "audit", folder / "logs", "--json").stdout
    (folder / "audit.json").write_text(result)


if __name__ == "__main__":
    store(STORED / vlmpack.__version__)
