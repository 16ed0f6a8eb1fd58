"""The forecast for a row of training.py, whose flags it takes, beside the measured gain.

With --check, both imports train once: "operations" counts their arithmetic, and "cpu" takes the
process's CPU time. vlmpack has its default options.
"""

import copy
import os
import tempfile
import time
from contextlib import nullcontext

import architectures
import datasets
import numpy as np
import operations
import training
import transformers
import trl
from baselines import labels_only_output_layer
from workload import argument_parser

import vlmpack


def forecast_by_epoch(flags, model, processor, records, batch_size):
    """The baseline's compute and vlmpack's, for each epoch."""
    loader = vlmpack.Loader(vlmpack.load(records, processor), model=copy.deepcopy(model))
    rank = 16 if flags.lora else None
    found = vlmpack.forecast(loader, model, batch_size=batch_size, lora_rank=rank)
    first, later = found.then[-1], found.later_epochs or found.then[-1]
    return np.ones(flags.epochs), np.array([first.total] + [later.total] * (flags.epochs - 1))


def measured_by_epoch(flags, model, processor, records, **how):
    counter, readings = operations.counter() if flags.check == "operations" else None, []

    class Meter(transformers.TrainerCallback):
        def on_epoch_end(self, *_, **__):
            readings.append(counter.get_total_flops() if counter else time.process_time())

        on_train_begin = on_epoch_end

    with tempfile.TemporaryDirectory() as folder:
        os.environ["VLMPACK_CACHE"] = folder
        trainer = training.script(flags, copy.deepcopy(model), processor, records, folder, **how)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.add_callback(Meter)
        with counter or nullcontext():
            trainer.train()
    return np.diff(readings)


def main():
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    datasets.disable_progress_bars()
    parser = argument_parser(__doc__)
    parser.add_argument("--check", choices=("operations", "cpu"))
    flags = training.parse_flags(parser)
    processor, model = architectures.build(flags.model, shrink=flags.shrink, tiled=flags.tiled)
    records, _ = training.records_of(flags, processor)
    given = flags, model, processor, records
    if flags.check == "cpu":  # imports, and loads the compiled kernels
        measured_by_epoch(*given[:3], records.select([0]), library=vlmpack, batch_size=1)
    if flags.check:
        ours = measured_by_epoch(*given, library=vlmpack, batch_size=flags.batch_sizes[0])
    parts = {"the first epoch": slice(1), "later epochs": slice(1, None), "all": slice(None)}
    for size in flags.trl_batch_sizes:
        print(f"The gain over TRL's batches of {size}")
        before, after = forecast_by_epoch(*given, size)
        theirs = flags.check and measured_by_epoch(*given, library=trl, batch_size=size)
        for title, part in list(parts.items())[: 1 if flags.epochs == 1 else None]:
            expected = before[part].sum() / after[part].sum()
            line = f"  {title:16} forecast {expected:5.2f}x"
            if flags.check:
                gain = theirs[part].sum() / ours[part].sum()
                line += f", {flags.check} {gain:5.2f}x ({expected / gain - 1:+.0%})"
            print(line)


if __name__ == "__main__":
    with labels_only_output_layer():
        main()
