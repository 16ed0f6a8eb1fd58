"""Episodes for any family, and their log-probabilities from the stock model, one at a time."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from support import chats

import vlmpack

BY_TOKEN = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")
TEMPERATURE = 0.7


class Episode(NamedTuple):
    """`inputs` are the processor's for the whole sequence, and `raw` the media it was given."""

    inputs: dict[str, Any]
    scored: list[bool]
    raw: dict[str, Any]

    @property
    def ids(self):
        return self.inputs["input_ids"][0]

    def rollout(self, *, processed=False):
        media = {"processed": self.inputs} if processed else self.raw
        return vlmpack.Rollout(self.ids, self.scored, **media)

    def then(self, tokens, scored=True):
        inputs, more = dict(self.inputs), torch.tensor([tokens], dtype=torch.int64)
        fill = {"input_ids": more, "attention_mask": torch.ones_like(more)}
        is_suffix = bool(self.inputs.get("has_suffix"))
        for name in inputs.keys() & BY_TOKEN:
            own = fill.get(name, torch.full_like(more, is_suffix))
            inputs[name] = torch.cat([inputs[name], own], 1)
        return Episode(inputs, self.scored + [scored] * len(tokens), self.raw)

    @property
    def arguments(self):
        unread = ("has_suffix", "labels", "num_soft_tokens_per_image")
        return {name: value for name, value in self.inputs.items() if name not in unread}


@cache
def picture(width, height):
    return chats.image(width, height).pil


def prompt(processor, *contents, **settings):
    """A chat of alternating turns, each a text or a list of texts, images and ready parts."""
    contents = [[each] if isinstance(each, str) else each for each in contents]
    parts = [[_part(each) for each in content] for content in contents]
    images = [part["image"] for own in parts for part in own if part["type"] == "image"]
    if type(processor).__name__ == "PaliGemmaProcessor":
        text = "<image>" * len(images) + contents[0][-1]
        inputs = processor(text=[text], images=[images], return_tensors="pt")
        inputs = {**inputs, "has_suffix": True}
    else:
        if not hasattr(processor, "tokenizer"):
            parts = ["".join(content) for content in contents]
        roles = ["user", "assistant"] * len(parts)
        messages = [{"role": role, "content": own} for role, own in zip(roles, parts, strict=False)]
        how = {"tokenize": True, "return_dict": True, "return_tensors": "pt"} | settings
        inputs = dict(processor.apply_chat_template(messages, add_generation_prompt=True, **how))
    return Episode(inputs, [False] * inputs["input_ids"].shape[1], {"images": images})


def _part(value):
    if isinstance(value, str):
        return {"type": "text", "text": value}
    return value if isinstance(value, dict) else {"type": "image", "image": value}


def words(processor, text):
    return getattr(processor, "tokenizer", processor).encode(text, add_special_tokens=False)


def scoring(episode, processor, text):
    """The episode with an earlier answer scored too."""
    ids, scored = episode.ids.tolist(), np.array(episode.scored)
    own = words(processor, text)[1:]  # its first token depends on the space before it
    start = next(at for at in range(len(ids)) if ids[at : at + len(own)] == own)
    scored[start : start + len(own)] = True
    return episode._replace(scored=scored.tolist())


def episodes(processor):
    """Two groups and a stray, shuffled, with all that sampling can give."""
    has_images = hasattr(processor, "tokenizer")
    one, two, three = ([picture(*size)] * has_images for size in [(70, 31), (33, 90), (20, 45)])
    first, second = (prompt(processor, [*own, "What is in the picture?"]) for own in (one, two))
    answer, other = words(processor, "A red square. It is green."), words(processor, "No, a circle")
    pad = getattr(processor, "tokenizer", processor).pad_token_id
    found = [
        first.then(answer),
        second.then(answer),
        first.then(answer[:3] + other),
        first.then(answer),
        first.then(answer[:4]),
        first.then(other, scored=False),
        second.then([pad, *other, pad]),
        first.then(answer[:2], scored=False).then(answer[2:] + other),
        second.then(other[:1]),
    ]
    if type(processor).__name__ == "PaliGemmaProcessor":  # one turn, which is all that is unscored
        return [each for at, each in enumerate(found) if at != 7]
    for result in (two, three):
        turns = [*one, "What is in the picture?"], "Look again", [*result, "Here it is."]
        found.append(scoring(prompt(processor, *turns), processor, "Look again").then(other))
    return [*found, prompt(processor, "What is 2 + 2?").then(other)]


def alone(model, episode, temperature=1.0):
    """Each scored token's log-probability and entropy."""
    logprobs = (model(**episode.arguments).logits[0, :-1].float() / temperature).log_softmax(-1)
    own = logprobs.gather(1, episode.ids[1:, None])[:, 0]
    scored = torch.tensor(episode.scored[1:])
    return own[scored], -(logprobs.exp() * logprobs).sum(1)[scored]


def loss_of(at, logprobs, entropies):
    """Each rollout, and each of its tokens, pulls in its own way."""
    factors = torch.cos(at + torch.arange(len(logprobs)))
    return (factors * logprobs + 0.3 * entropies).sum() / 20


def gradients(model):
    """Those that are not all zero. They are then cleared."""
    found = {n: p.grad for n, p in model.named_parameters() if p.grad is not None and p.grad.any()}
    model.zero_grad()
    return found


def expected_of(model, episodes):
    values = [alone(model, each, TEMPERATURE) for each in episodes]
    sum(loss_of(at, *each) for at, each in enumerate(values)).backward()
    return dict(enumerate(values)), gradients(model)


def trained(model, batches, offset=0):
    """A backward pass for each batch. Gives each rollout's values."""
    values = {}
    for batch in batches:
        how = {"temperature": TEMPERATURE, "entropy": True}
        logprobs, entropies = vlmpack.token_logprobs(model(**batch), batch, **how)
        ids = [at + offset for row in batch.sample_ids for at in row]
        own = dict(zip(ids, zip(logprobs, entropies, strict=True), strict=True))
        sum((loss_of(at, *each) for at, each in own.items()), logprobs.zero).backward()
        assert not values.keys() & own.keys()
        values |= own
    return values


def assert_as_alone(model, batches, expected):
    torch.testing.assert_close(trained(model, batches), expected[0], atol=2e-4, rtol=0)
    found, zeros = gradients(model), {n: torch.zeros_like(p) for n, p in model.named_parameters()}
    torch.testing.assert_close(zeros | found, zeros | expected[1], atol=1e-4, rtol=2e-3)
