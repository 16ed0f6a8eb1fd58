"""Train nanoVLM. Run it from your checkout of nanoVLM, whose `models` package it imports.

PYTHONPATH=. torchrun --nproc-per-node 2 path/to/train_nanovlm.py DATA --model CHECKPOINT
"""

import torch
from models.vision_language_model import VisionLanguageModel
from nanovlm_packing import forward, keep_samples_apart
from torch.nn.parallel import DistributedDataParallel
from training_setup import budgets, join_job, parse_flags

import vlmpack

flags, device = parse_flags(__doc__), join_job()
model = VisionLanguageModel.from_pretrained(flags.model).to(device)
keep_samples_apart(model)

processor = vlmpack.NanoVLMProcessor(model.tokenizer, model.cfg)
data = vlmpack.load(flags.data, processor, image_root=flags.image_root)
train, val = data.split(flags.eval_fraction)
options = budgets(flags) | {"batch_size": flags.batch_size}
loader = vlmpack.Loader(train, grad_accum=flags.grad_accum, **options)
print(vlmpack.verify(model, loader, forward=forward))

parallel = DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), flags.learning_rate)
for batch in loader.epochs(flags.epochs):
    _, loss = forward(parallel, batch.to(device))
    vlmpack.scale_loss(loss, batch).backward()
    if batch.ends_step:
        optimizer.step()
        optimizer.zero_grad()
    if batch.ends_epoch:
        eval_loss = vlmpack.eval_loss(model, vlmpack.Loader(val, **options), forward=forward)
        if loader.rank == 0:
            print(f"epoch {batch.epoch}: eval loss {eval_loss:.6f}")
            model.save_pretrained(flags.out)
