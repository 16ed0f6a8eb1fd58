"""Train with Ray Train, which starts again from the last checkpoint if a worker dies.

python examples/train_ray.py DATA --model MODEL

Give absolute paths, as workers have a working directory of their own.
To resume, give the same --out.
"""

import tempfile
from pathlib import Path

import ray.train
import torch
from ray.train.torch import TorchTrainer, prepare_model
from training_setup import budgets, load_model_and_data, parse_flags

import vlmpack


def on_each_worker(config):
    flags = config["flags"]
    model, train, _ = load_model_and_data(flags)
    # Ray has made the process group, from which the loader takes its rank.
    loader = vlmpack.Loader(
        train,
        batch_size=flags.batch_size,
        grad_accum=flags.grad_accum,
        model=model,
        **budgets(flags),
    )
    ddp = prepare_model(model, parallel_strategy_kwargs={"find_unused_parameters": True})
    optimizer = torch.optim.AdamW(model.parameters(), flags.learning_rate)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    steps = 0
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            steps, states = torch.load(Path(folder, "state.pt"), "cpu")
        for name, state in states.items():
            parts[name].load_state_dict(state)

    with vlmpack.Recorder(flags.out / "logs") as recorder:
        recorder.resume(steps)  # also at 0: a worker may have died before the first checkpoint
        for batch in recorder.watch(loader.epochs(flags.epochs)):
            vlmpack.scale_loss(ddp(**batch), batch).backward()
            if batch.ends_step:
                optimizer.step()
                optimizer.zero_grad()
                steps += 1
                if steps % flags.save_steps == 0:
                    save(steps, parts)
        save(steps, parts)


def save(steps, parts):
    """Every worker must report. All have the same state, so one saves it."""
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = None
        if parts["loader"].rank == 0:
            states = {name: part.state_dict() for name, part in parts.items()}
            torch.save((steps, states), Path(folder, "state.pt"))
            checkpoint = ray.train.Checkpoint.from_directory(folder)
        ray.train.report({"steps": steps}, checkpoint)


def fit(flags, work=on_each_worker):
    if flags.resume:
        raise SystemExit("Ray finds its own checkpoint in --out. Leave --resume out.")
    flags.out = flags.out.resolve()
    return TorchTrainer(
        work,
        train_loop_config={"flags": flags},
        scaling_config=ray.train.ScalingConfig(num_workers=2, use_gpu=torch.cuda.is_available()),
        run_config=ray.train.RunConfig(
            name="ray",
            storage_path=str(flags.out),
            failure_config=ray.train.FailureConfig(max_failures=1),
        ),
    ).fit()


if __name__ == "__main__":
    print(fit(parse_flags(__doc__)).checkpoint)
