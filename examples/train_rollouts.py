"""GRPO in a plain loop: teach a model to name a picture's colour.

python examples/train_rollouts.py [MODEL] [STEPS]
"""

import sys

import torch
import transformers
from PIL import Image

import vlmpack

name = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolVLM-256M-Instruct"
steps, group = int(sys.argv[2]) if sys.argv[2:] else 20, 8
processor = transformers.AutoProcessor.from_pretrained(name)
model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
model.to("cuda" if torch.cuda.is_available() else "cpu").train()
optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
stop = processor.tokenizer.eos_token_id
sampling = {"do_sample": True, "top_k": 0, "max_new_tokens": 8, "eos_token_id": stop}

prompts, colours = [], []
for colour in ("red", "green", "blue", "orange"):
    image = Image.new("RGB", (64, 64), colour)
    content = [{"type": "image", "image": image}, {"type": "text", "text": "Which colour?"}]
    chat = [{"role": "user", "content": content}]
    ids = processor.apply_chat_template(chat, add_generation_prompt=True, tokenize=True)[0]
    prompts += [vlmpack.Rollout(ids, images=[image])] * group
    colours += [colour] * group

for step in range(steps):
    written = vlmpack.generate_shared(model, prompts, processor, **sampling)
    answers = written[:, max(len(prompt.token_ids) for prompt in prompts) :].tolist()
    answers = [own[: own.index(stop) + 1] if stop in own else own for own in answers]
    texts = processor.batch_decode(answers)
    is_right = [colour in text.lower() for colour, text in zip(colours, texts, strict=True)]
    rewards = torch.tensor(is_right).float().view(-1, group)
    advantages = (rewards - rewards.mean(1, keepdim=True)).flatten().tolist()

    rollouts = []
    for prompt, answer in zip(prompts, answers, strict=True):
        scored = [False] * len(prompt.token_ids) + [True] * len(answer)
        rollouts.append(vlmpack.Rollout([*prompt.token_ids, *answer], scored, prompt.images))
    for batch in vlmpack.pack_rollouts(rollouts, processor, model=model):
        logprobs = vlmpack.token_logprobs(model(**batch), batch)
        places = [at for row in batch.sample_ids for at in row]
        gains = (advantages[at] * own.sum() for at, own in zip(places, logprobs, strict=True))
        # The factor suits DDP and FSDP too, which average over the ranks.
        (-sum(gains, logprobs.zero) * batch.world_size / batch.num_label_tokens).backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: reward {rewards.mean():.2f}")
