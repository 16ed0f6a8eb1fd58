"""`vlmpack.generate`: a model's answer to each sample, beside the reference."""

from typing import Any, NamedTuple

import torch

from vlmpack.data.dataset import Dataset
from vlmpack.integrations.evaluation.losses import evaluating, from_all_ranks
from vlmpack.integrations.evaluation.prompts import PromptLoader


class Answer(NamedTuple):
    """What a model wrote for one sample.

    Attributes:
        id: The sample's id.
        source: The name of its source.
        text: The model's answer, without its reasoning.
        reference: The data's answer, likewise. It is empty if the source has no answers.
        reasoning: What a thinking model wrote before its answer.
    """

    id: int
    source: str
    text: str
    reference: str
    reasoning: str = ""


def generate(model: Any, prompts: Dataset | PromptLoader, **settings: Any) -> list[Answer]:
    """Have a model write the last answer of each sample. Every rank must call it.

    A prompt has the very tokens that it has in training. This is not tested with FSDP or ZeRO-3.

    Args:
        model: A transformers model, which may be wrapped by PEFT or DDP.
        prompts: A `Dataset` that was loaded without `train_on="all"`, or a `PromptLoader`.
        **settings: For the model's `generate`. By default it is greedy, writes up to 128 tokens,
            and stops where an answer stops in training.

    Returns:
        The answers of all ranks, in the order of their ids.
    """
    loader = prompts if isinstance(prompts, PromptLoader) else PromptLoader(prompts)
    family = loader.data.family
    if isinstance(model, torch.nn.parallel.DistributedDataParallel):
        model = model.module
    theirs = model.generation_config.eos_token_id
    stops = [
        *family.encoder.stop_token_ids,
        *([theirs] if isinstance(theirs, int) else theirs or ()),
    ]
    usual: dict[str, Any] = {
        "do_sample": False,
        "use_cache": True,
        "pad_token_id": family.pad_token_id,
        "eos_token_id": sorted(set(stops)) or None,
    }
    # An argument would override the user's generation_config.
    config = settings.get("generation_config")
    given = {*settings, *(() if config is None else config.to_diff_dict())}
    usual |= {} if "max_length" in given else {"max_new_tokens": 128}
    settings = {name: value for name, value in usual.items() if name not in given} | settings
    answers, weight = [], next(model.parameters())
    with evaluating(model):
        for batch in loader:
            ids = model.generate(**batch.to(weight.device), **settings)
            written = getattr(ids, "sequences", ids)[:, batch["input_ids"].shape[1] :].tolist()
            copies = len(written) // len(batch.sample_ids)  # with num_return_sequences
            for at, tokens in enumerate(written if batch.references else ()):
                row = at // copies
                reasoning, text = family.encoder.thought_and_text(tokens, stops)
                (sample_id,), (source,) = batch.sample_ids[row], batch.sources[row]
                answers.append(Answer(sample_id, source, text, batch.references[row], reasoning))
    return sorted(from_all_ranks(answers, loader.ranks), key=lambda answer: answer.id)
