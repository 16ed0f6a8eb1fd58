"""Train with PyTorch Lightning, on every GPU of the machine.

python examples/train_lightning.py DATA --model MODEL
"""

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from training_setup import budgets, load_model_and_data, parse_flags

import vlmpack


class Finetuning(lightning.LightningModule):
    def __init__(self, model, learning_rate):
        super().__init__()
        self.model, self.learning_rate = model, learning_rate

    def training_step(self, batch):
        # Lightning averages over ranks and over a step's batches.
        averaged = self.trainer.world_size * self.trainer.accumulate_grad_batches
        return vlmpack.scale_loss(self.model(**batch), batch, averaged)

    def validation_step(self, batch):
        tokens = int((batch["labels"] != -100).sum())
        self.log("eval_loss", self.model(**batch).loss, batch_size=tokens, sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.learning_rate)


if __name__ == "__main__":
    flags = parse_flags(__doc__)
    model, train, val = load_model_and_data(flags)
    options = budgets(flags) | {"batch_size": flags.batch_size, "model": model}
    trainer = lightning.Trainer(
        # Some vision towers have layers that the model never runs, such as LLaVA's last.
        strategy="ddp_find_unused_parameters_true",
        max_epochs=flags.epochs,
        accumulate_grad_batches=flags.grad_accum,
        default_root_dir=flags.out,
        callbacks=ModelCheckpoint(flags.out, every_n_train_steps=flags.save_steps),
    )
    trainer.fit(
        Finetuning(model, flags.learning_rate),
        vlmpack.Loader(train, **options),
        vlmpack.Loader(val, **options),
        ckpt_path=flags.resume,
    )
