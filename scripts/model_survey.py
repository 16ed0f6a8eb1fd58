"""Try every image-text-to-text type of the installed transformers, and tabulate what happens.

    python scripts/model_survey.py [TYPE ...] [--out docs/reference/model-table.md]

Each type is built tiny with random weights, in a process of its own. The exit status is 1 if
vlmpack crashes on one, or accepts one on which `verify` then fails.
"""

import argparse
import logging
import multiprocessing
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

import vlmpack
from vlmpack.models.attention.isolation import check_one_sequence, needs_of

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
from support import any_model, chats, kits, tiny  # type: ignore[import-not-found]

REAL_WEIGHTS = {"idefics3": "SmolVLM-256M-Instruct", "smolvlm": "SmolVLM2-256M-Video-Instruct"}
HEADINGS = {
    "wrong": "Faults in vlmpack",
    "packed": "Packed, and proved equal to each sample alone",
    "unpacked": 'Served unpacked, with `strategy="by-length"`, and proved equal likewise',
    "refused": "Refused, with this reason",
    "not built": "Not built tiny from their defaults, and so judged by their configuration alone",
}
_SECONDS = 300
_LOOSEST_PROOF = 0.05  # of a gradient


def build(model_type: str) -> Any:
    """The tests' own tiny model where there is one. The processor's output must run in it."""
    if name := tiny.BY_TYPE.get(model_type):
        return tiny.build(name, stock=True)
    processor, built = any_model.build(model_type)
    # from_pretrained sets up more than a constructor does. These processors have settings that
    # are not saved, so they stay as they were built.
    with TemporaryDirectory() as folder:
        built.save_pretrained(folder)
        model = type(built).from_pretrained(folder)
    with torch.no_grad():
        for sample in chats.conversations()[:3]:
            if len(sample.images) < 2:
                model(**chats.processed(processor, sample))
    return processor, model


def records() -> list[Any]:
    """Four samples, and one more that shares a prefix."""
    found = kits.records(turns=1)[:4]
    return [*found, found[1]]


def judge(model_type: str) -> tuple[str, str]:
    try:
        processor, model = build(model_type)
    except Exception as error:
        print(f"  {model_type} was not built: {error!r:.200}", file=sys.stderr)
        return by_configuration(model_type)
    try:
        data = vlmpack.load(records(), processor, on_error="raise")
        data.family.check_model(model.config, packed=False)
    except vlmpack.VlmpackError as error:
        return "refused", reason_in(str(error))
    refusal = data.family.needs.refusal
    for way, loader in loaders(data, model):
        if not (result := vlmpack.verify(model, loader, batches=3 if refusal else 1)):
            return "wrong", f"{way}: {result.findings[0].evidence}"
        if result.step is None or result.step.tolerance > _LOOSEST_PROOF:
            return "wrong", f"{way}: the training step proves nothing: {result.step}"
    vlmpack.forecast(loader, model)
    if refusal:
        return "unpacked", reason_in(refusal)
    is_general = data.family.name == "general"
    return "packed", "the general adapter" if is_general else f"the family `{data.family.name}`"


def loaders(data: Any, model: Any) -> Iterator[tuple[str, Any]]:
    """Each way to train the model, which is prepared for it before its loader is given."""
    needs, tokens = data.family.needs, int(data.index.tokens.sum())
    loader = partial(vlmpack.Loader, data, num_workers=0)
    if needs.refusal:
        yield "unpacked", loader(4 * tokens, strategy="by-length")
        return
    if not needs.packed_attention:
        yield "packed", loader(tokens + 50)
    vlmpack.use_packed_attention(model)
    yield "per-sample attention", loader(tokens + 50, logits="labels")
    yield "shared prefixes", loader(tokens + 50, share_prefix=True)


def by_configuration(model_type: str) -> tuple[str, str]:
    try:
        config = transformers.AutoConfig.for_model(model_type)
    except Exception:
        return "not built", "it has no default configuration; run `verify`"
    try:
        check_one_sequence(config)
    except vlmpack.UnsupportedModelError:
        return "not built", "refused: it has an encoder and a decoder"
    if refusal := needs_of(config).refusal:
        return "not built", f"not packed: {reason_in(refusal)}"
    return "not built", "unproved: a loader that has the model verifies it"


def reason_in(message: str) -> str:
    if "ids differ" in message:
        return "the general adapter's ids differ from the processor's on a trial sample"
    if "the processor fails" in message:
        return "its processor fails on a trial sample"
    if "takes images at token" in message:
        return "the general adapter takes another of its image tokens for the model's"
    if "fails on a text" in message:
        return "its processor fails on a text with its bare image token"
    reason = message.partition(": ")[2] or f"its processor {message.partition(' ')[2]}"
    return reason.partition(". ")[0].partition("; ")[0].partition(" (")[0]


def judge_safely(model_type: str) -> tuple[str, str]:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    try:
        return judge(model_type)
    except Exception as error:
        return "wrong", f"{error!r:.300}"


def page(results: dict[str, tuple[str, str]]) -> str:
    types: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for model_type, (verdict, detail) in results.items():
        real = f" (also {REAL_WEIGHTS[model_type]})" if model_type in REAL_WEIGHTS else ""
        types[verdict][detail].append(f"`{model_type}`{real}")
    lines = [
        "# Table of models\n",
        "`python scripts/model_survey.py --out docs/reference/model-table.md` writes this page. "
        f"It tried the {len(results)}\nimage-text-to-text types of transformers "
        f"{transformers.__version__} on a CPU, tiny and with random weights.\n"
        "A type is proved if, loaded with "
        "`from_pretrained`, it passes `verify`: equal logits in eval mode,\nand then equal "
        "gradients in a training step. Real weights ran only where a checkpoint is named.\n"
        "[Models](models.md) explains the terms.",
    ]
    for verdict in filter(types.get, HEADINGS):
        lines += [f"\n## {HEADINGS[verdict]}\n", "| types | how or why |", "| --- | --- |"]
        lines += [f"| {', '.join(own)} | {why} |" for why, own in sorted(types[verdict].items())]
    return "\n".join(lines) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "types", nargs="*", default=sorted(MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)
    )
    parser.add_argument("--out", type=Path)
    flags, results = parser.parse_args(), {}
    judge_safely("llava")  # so that each fork finds the imports and the kernels ready
    for model_type in flags.types:
        with multiprocessing.get_context("fork").Pool(1) as pool:
            try:
                results[model_type] = pool.apply_async(judge_safely, [model_type]).get(_SECONDS)
            except multiprocessing.TimeoutError:
                results[model_type] = "wrong", f"no result within {_SECONDS} s"
        print(model_type, *results[model_type], sep=": ", flush=True)
    if flags.out:
        flags.out.write_text(page(results), encoding="utf-8")
    return any(verdict == "wrong" for verdict, _ in results.values())


if __name__ == "__main__":
    sys.exit(main())
