"""`vlmpack.audit_logs`: judge a job from its logs."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from vlmpack.audit.epochs import Tally
from vlmpack.audit.evaluation import judge_evaluation
from vlmpack.audit.findings import EvaluationSummary, Findings, TrainingSummary, counted, listed
from vlmpack.audit.history import History
from vlmpack.audit.log_format import SampleId, is_training
from vlmpack.audit.lookup import LoggedBatch, Lookup, batches_with
from vlmpack.audit.passes import LoggedPass, Logs, Track
from vlmpack.audit.reader import Paths, read_logs
from vlmpack.audit.runs import Run, group_runs
from vlmpack.audit.training import Training
from vlmpack.errors import SettingsError

RESULT_VERSION = 1


def audit_logs(logs: Paths, *, finished: bool | None = None) -> "Audit":
    """Judge whether a job lost, repeated or leaked samples, from its `Recorder` logs.

    Args:
        logs: The folder of one job with all its resumes, or a list of paths.
        finished: Whether the last epoch ran to its end, where the logs leave that in doubt.

    Returns:
        The findings. `audit.ok` is true for a sound job.

    Raises:
        DataError: There are no logs, or one is damaged before its last line.
    """
    return Audit(read_logs(logs), finished)


class Audit:
    """What `audit_logs` found. It is true if there is no fault.

    Attributes:
        faults: What went wrong. Each has a `kind`, a `message`, a `count` and `examples`.
        notes: Findings of the same form that are not faults.
        training: A summary for each training split. Its `times_seen` says how many samples came how
            often, and its `never_seen` counts the others by reason.
        evaluation: A summary for each evaluation split.
    """

    def __init__(self, logs: Logs, finished: bool | None) -> None:
        self._logs = logs
        findings = Findings(logs.codes)
        self.faults, self.notes = findings.faults, findings.notes
        for kind, message in logs.remarks:
            findings.note(kind, message)
        tracks = _tracks(logs)
        _check_expectations(logs, tracks, findings)
        repeats = Counter(track.split for track in tracks)
        titles = {
            track: f"{track.split} ({track.source})" if repeats[track.split] > 1 else track.split
            for track in tracks
        }
        runs = {track: group_runs(tracks[track], titles[track], findings) for track in tracks}
        trained = [track for track in tracks if is_training(track.split)]

        self._lookups: dict[str, Lookup] = {}
        judged: dict[Track, Training] = {}
        for track in trained:
            title = titles[track]
            history = History(runs[track], title, findings, trust_model_steps=len(trained) == 1)
            judged[track] = Training(runs[track], history, logs, title, findings, finished)
            self._lookups[title] = Lookup(history, title, logs.codes)

        self.evaluation: list[EvaluationSummary] = []
        self._evaluation_runs: dict[str, list[Run]] = {}
        evaluated: dict[Track, Tally] = {}
        for track in (track for track in tracks if track not in judged):
            summary, evaluated[track] = judge_evaluation(runs[track], logs, titles[track], findings)
            self.evaluation.append(summary)
            self._evaluation_runs[titles[track]] = runs[track]

        self.training: list[TrainingSummary] = []
        for track, training in judged.items():
            related = []
            for other, samples in evaluated.items():
                pair = f"{titles[track]} and {titles[other]}"
                if not _share_ids(tracks[track][0], tracks[other][0]):
                    message = f"{pair} have ids from different data, so overlap is unchecked."
                    findings.note("other source", message)
                    continue
                related.append(samples.ids)
                _check_overlap(training.seen, samples, pair, findings)
            self.training.append(training.summary(Tally.of(related)))

    @property
    def ok(self) -> bool:
        """Whether there is no fault."""
        return not self.faults

    def __bool__(self) -> bool:
        return self.ok

    def batches_in_step(
        self, step: int, epoch: int | None = None, *, split: str | None = None
    ) -> list[LoggedBatch]:
        """Look up what every rank had in a training step.

        Args:
            step: With `epoch`, as logged, which is from 0 for a `Loader`. Without, it counts over
                the whole job from 1, as trainers do, unless a loop logged such a count of its own.
            epoch: The epoch that `step` counts within.
            split: Which training split, if there are several.

        Returns:
            The batches, with any that a resume rolled back, which are marked.
        """
        if split is None and len(self._lookups) == 1:
            (split,) = self._lookups
        if split not in self._lookups:
            raise SettingsError(
                f"Choose the training split whose steps are meant: {listed(self._lookups)}."
                if self._lookups
                else "The logs hold evaluation only, and so no training steps."
            )
        return self._lookups[split].step(step, epoch)

    def samples_in_step(
        self, step: int, epoch: int | None = None, *, split: str | None = None
    ) -> list[SampleId]:
        """Look up what the final model was trained on in a step.

        Args:
            step: As in `batches_in_step`.
            epoch: As in `batches_in_step`.
            split: As in `batches_in_step`.

        Returns:
            The samples' ids.
        """
        batches = self.batches_in_step(step, epoch, split=split)
        return [sample for batch in batches if not batch.rolled_back for sample in batch.ids]

    def locate(self, sample_id: SampleId) -> list[LoggedBatch]:
        """Look up when a sample was used.

        Args:
            sample_id: Its id, as logged.

        Returns:
            Every batch that held it: training batches by step, then evaluation batches.
        """
        codes = self._logs.codes
        code = codes.encode(sample_id.item() if hasattr(sample_id, "item") else sample_id)
        found = [batch for lookup in self._lookups.values() for batch in lookup.sample(code)]
        found.sort(key=lambda batch: (batch.split, batch.run, batch.global_step))
        return found + [
            LoggedBatch(
                split=title,
                run=run.number,
                rank=one.rank,
                epoch=one.epoch,
                step=one.steps[batch],
                global_step=None,
                rolled_back=False,
                ids=codes.decode(one.ids(batch, batch + 1)),
            )
            for title, runs in self._evaluation_runs.items()
            for run in runs
            for passes in run.ranks.values()
            for one in passes
            for batch in batches_with(one, code)
        ]

    def to_dict(self) -> dict[str, Any]:
        """All figures as JSON values, with up to 20 example ids for each finding."""
        parts: dict[str, list[Any]] = {
            name: [asdict(entry) for entry in getattr(self, name)]
            for name in ("faults", "notes", "training", "evaluation")
        }
        return {"version": RESULT_VERSION, "ok": self.ok, "logs": len(self._logs.logs), **parts}

    def __repr__(self) -> str:
        kinds = listed(dict.fromkeys(fault.kind for fault in self.faults))
        return f"Audit({counted(len(self.faults), 'fault')}{kinds and ': '}{kinds})"


def _tracks(logs: Logs) -> dict[Track, list[LoggedPass]]:
    tracks = defaultdict(list)
    for log in logs.logs:
        for one in log.passes:
            tracks[one.track].append(one)
    return {track: passes for track, passes in tracks.items() if any(map(len, passes))}


def _check_expectations(logs: Logs, tracks: Iterable[Track], findings: Findings) -> None:
    used = {known for track in tracks for known in (track, track._replace(source=""))}
    for track in sorted({track for log in logs.logs for track, _ in log.expectations} - used):
        findings.note(
            "unused expectation",
            f"Samples are expected for the split {track.split!r} and source {track.source!r}, but "
            "no batch is logged there. Check that expect and record spell them alike.",
        )


def _share_ids(one: LoggedPass, other: LoggedPass) -> bool:
    """Whether equal ids in the two passes mean the same sample.

    A loader names its source automatically, so a loop that names none may be using the same data.
    """
    sources = {each.track.source for each in (one, other)}
    is_named_by_hand = any(each.track.source and not each.is_watched for each in (one, other))
    return len(sources) == 1 or ("" in sources and not is_named_by_hand)


def _check_overlap(trained: Tally, evaluated: Tally, pair: str, findings: Findings) -> None:
    leaked = evaluated.ids[trained.holds(evaluated.ids)]
    if len(leaked):
        findings.fault(
            "overlap",
            f"{pair} overlap: {len(leaked):,} of the {counted(len(evaluated), 'sample')} evaluated "
            "were also trained on. Split alike on every rank. If the ids count through different "
            "data, name it with source= in record or watch.",
            leaked,
        )
