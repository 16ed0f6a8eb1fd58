"""Jobs whose ranks take turns in one process, and ways to read their audits."""

import numpy as np

import vlmpack


def kinds(findings):
    return {finding.kind for finding in findings}


def faults(folder, **how):
    return kinds(vlmpack.audit_logs(folder, **how).faults)


def only(findings, kind):
    (found,) = [finding for finding in findings if finding.kind == kind]
    return found


def kill(recorder):
    """Leave the log as a kill would: without its closing line."""
    written = recorder.path.read_bytes()
    recorder.close()
    recorder.path.write_bytes(written)


def shuffled_steps():
    """The epoch and the ids of each step of a sound job: 3 epochs of 6 steps of 8 samples."""
    return [
        (epoch, ids)
        for epoch in range(3)
        for ids in np.random.default_rng(epoch).permutation(48).reshape(-1, 8)
    ]


def own_loop(folder, steps, *, world_size=2, first=0, killed=False, before=None, ranks=None):
    """Log `steps`, numbered from `first` over the whole job. `before` gets each new Recorder."""
    paths = []
    for rank in range(world_size) if ranks is None else ranks:
        recorder = vlmpack.Recorder(folder, rank, world_size)
        if before:
            before(recorder)
        for step, (epoch, ids) in enumerate(steps, first):
            recorder.record(ids[rank::world_size], epoch=epoch, step=step)
        kill(recorder) if killed else recorder.close()
        paths.append(recorder.path)
    return paths
