"""The script and the command that train as a report describes."""

import re
import shlex
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from vlmpack.options import as_flags, names_of
from vlmpack.planning import PlanSettings
from vlmpack.planning.settings import PlanOptions

_URL_SECRET = re.compile(r"(?<=://)[^/\s@]+@|(?P<url>\bhttps?://[^\s?]{1,2000})\?\S*[^\s,:]")
_LINE = 100
_IN_TRL = {"batch_size": "per_device_train_batch_size", "grad_accum": "gradient_accumulation_steps"}
_AUTO_CLASSES = {True: "AutoModelForImageTextToText", False: "AutoModelForCausalLM"}

_ONE_PROCESS = """\
device = "cuda" if torch.cuda.is_available() else "cpu"
"""
_MANY_PROCESSES = """\
device = "cpu"
if torch.cuda.is_available():
    device = f"cuda:{os.environ['LOCAL_RANK']}"
    torch.cuda.set_device(device)
torch.distributed.init_process_group("gloo" if device == "cpu" else "nccl")
"""
_TRAINING = """\
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
for batch in loader:
    outputs = model(**batch)
    vlmpack.scale_loss(outputs, batch).backward()
    if batch.ends_step:
        optimizer.step()
        optimizer.zero_grad()
"""
_PAIR_TRAINING = """\
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)
for batch in loader:  # of preference pairs, so the loss is DPO's
    chosen, rejected = vlmpack.pair_logprobs(model(**batch), batch)
    with torch.no_grad():
        old_chosen, old_rejected = vlmpack.pair_logprobs(reference(**batch), batch)
    margins = (chosen - old_chosen) - (rejected - old_rejected)
    loss = -torch.nn.functional.logsigmoid(0.1 * margins).sum()
    (loss * loader.world_size / batch.num_samples).backward()
    if batch.ends_step:
        optimizer.step()
        optimizer.zero_grad()
"""
_SOME_PAIRS = """\
# Some samples are preference pairs, which this loop cannot train on, so it leaves them out.
# For DPO, give vlmpack.DPOTrainer data.filter(lambda sample: sample.is_pair).
"""
_OWN_MODEL = """\
for batch in loader:
    # Give **batch.to(device) to your own model here.
    print(batch.step, batch["input_ids"].shape)
"""


@dataclass(frozen=True, kw_only=True)
class LoadArguments:
    """How the data was loaded. With no `processor`, `source` is a table of sizes.

    The mappings are keyword arguments of `FixedImageProcessor`, `load`, `Dataset.split` and
    `Loader`, in that order, and then flags of `vlmpack train`. None has what `PlanSettings` holds.
    """

    source: str
    processor: str | None = None
    model: str | None = None  # where it is not the processor's
    fixed_images: Mapping[str, Any] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)
    split: Mapping[str, Any] = field(default_factory=dict)
    loading: Mapping[str, Any] = field(default_factory=dict)
    training: Mapping[str, Any] = field(default_factory=dict)
    epoch: int = 0


@dataclass(frozen=True, kw_only=True)
class DataNeeds:
    """What the samples ask of the model and of the loop."""

    takes_images: bool = True
    share_of_pairs: float = 0.0


class _Code(str):
    """An argument that is Python code, and so is written without quotes."""

    def __repr__(self) -> str:
        return str(self)


def without_secrets(text: str) -> str:
    """`text` without the passwords and signatures of its URLs, since reports get shared."""
    return _URL_SECRET.sub(lambda found: found["url"] or "", text)


def script(origin: LoadArguments, settings: PlanSettings, needs: DataNeeds | None = None) -> str:
    """A whole Python file."""
    if origin.processor is None:
        body = _on_sizes(origin, settings)
    else:
        body = _on_data(origin, settings, needs or DataNeeds())
    imports = {
        "copy.deepcopy(": "import copy",
        "json.loads(os": "import json",
        "os.environ[": "import os\n",
        "torch.": "import torch",
        **{f"{auto}.": f"from transformers import {auto}\n" for auto in _AUTO_CLASSES.values()},
        "vlmpack.": "import vlmpack",
        "= Planner(": "from vlmpack.planning import Planner, PlanSettings",
        "= read_sizes(": "from vlmpack.sources.sizes_csv import read_sizes",
    }
    return "\n".join(line for use, line in imports.items() if use in body) + "\n\n" + body


def command(origin: LoadArguments, settings: PlanSettings) -> str | None:
    """`vlmpack train` with the script's options, or None if there is no model to train."""
    if origin.processor is None or origin.fixed_images:
        return None
    model = origin.model or origin.processor
    options: dict[str, Any] = {"model": model}
    if model != origin.processor:
        options["processor"] = origin.processor
    options |= {**origin.options, **origin.split, **_chosen(settings), **origin.loading}
    options |= origin.training
    if (shortening := origin.options.get("overlong")) and shortening != options["overlong"]:
        # A command has one --overlong, so what is still too long is left out by its length.
        options = {"max_sample_tokens": settings.max_tokens, **options, "overlong": shortening}
    if "cost_weights" in options:
        options["cost_weights"] = asdict(settings.cost_weights)
    if type(options.get("share_prefix")) is int:
        options["max_group_size"] = options.pop("share_prefix")
    ranks = options.pop("world_size", 1)
    options.pop("token", None)  # the hub's client reads HF_TOKEN
    start = f"torchrun --nproc-per-node {ranks} -m vlmpack" if ranks > 1 else "vlmpack"
    is_open = without_secrets(origin.source) == origin.source
    words = [start, "train", shlex.quote(origin.source) if is_open else '"$DATA_URL"']
    for name, value in options.items():
        if name == "storage_options" or without_secrets(str(value)) != str(value):
            words.append(f'--{name.replace("_", "-")} "${name.upper()}"')
        else:
            words.append(as_flags({_IN_TRL.get(name, name): value}))
    return " ".join(words)


def _on_sizes(origin: LoadArguments, settings: PlanSettings) -> str:
    given = _changed(settings)
    loader = {name: value for name, value in given.items() if name != "world_size"}
    return (
        _call("sizes = read_sizes", origin.source)
        + _call("settings = PlanSettings", **given)
        + f"plan = Planner(sizes, settings).plan(epoch={origin.epoch})\n"
        + "print(plan)\nprint(plan.batch(rank=0, index=0))  # the samples in each row\n\n\n"
        + "def make_loader(source, processor):\n"
        + "    data = vlmpack.load(source, processor)\n"
        + _call("return vlmpack.Loader", _Code("data"), indent="    ", **loader)
    )


def _on_data(origin: LoadArguments, settings: PlanSettings, needs: DataNeeds) -> str:
    source: str = origin.source
    if without_secrets(source) != source:
        source = _Code('os.environ["DATA_URL"]')
    options = dict(origin.options)
    root = str(options.get("image_root"))
    if without_secrets(root) != root:
        options["image_root"] = _Code('os.environ["IMAGE_ROOT"]')
    if "storage_options" in options:
        options["storage_options"] = _Code('json.loads(os.environ["STORAGE_OPTIONS"])')
    if "token" in options:
        options["token"] = _Code('os.environ["HF_TOKEN"]')
    loader = _changed(settings) | dict(origin.loading)
    is_distributed = loader.pop("world_size", None) is not None

    text = (_MANY_PROCESSES if is_distributed else _ONE_PROCESS) + "\n"
    processor = origin.processor
    if origin.fixed_images:
        text += _call("processor = vlmpack.FixedImageProcessor", processor, **origin.fixed_images)
        processor = _Code("processor")
    text += _call("data = vlmpack.load", source, processor, **options)
    if origin.split:
        text += _call("train, val = data.split", **origin.split)
    samples = "train" if origin.split else "data"
    if 0 < needs.share_of_pairs < 1:
        text += f"{_SOME_PAIRS}{samples} = {samples}.filter(lambda sample: not sample.is_pair)\n"
    if not origin.fixed_images:
        text += _model(origin, needs)
        loader = {"model": _Code("model"), **loader}
    text += _call("loader = vlmpack.Loader", _Code(samples), **loader)
    text += f"loader.set_epoch({origin.epoch})\n\n"
    text += _OWN_MODEL if origin.fixed_images else _training(settings, needs)
    return text + "torch.distributed.destroy_process_group()\n" * is_distributed


def _model(origin: LoadArguments, needs: DataNeeds) -> str:
    load = f"model = {_AUTO_CLASSES[needs.takes_images]}.from_pretrained"
    text = "# In bfloat16, most of AdamW's updates would be rounded away.\n"
    text += _call(load, origin.model or origin.processor, dtype=_Code("torch.float32"))
    text += "model.to(device).train()\n"
    if needs.share_of_pairs == 1:
        text += "reference = vlmpack.use_packed_attention(copy.deepcopy(model).eval())\n"
    return text


def _training(settings: PlanSettings, needs: DataNeeds) -> str:
    wrap = "model = torch.nn.parallel.DistributedDataParallel"
    text = _call(wrap, _Code("model"), find_unused_parameters=True) * (settings.world_size > 1)
    return text + (_PAIR_TRAINING if needs.share_of_pairs == 1 else _TRAINING)


def _chosen(settings: PlanSettings) -> dict[str, Any]:
    """The settings that are not the defaults. The loader works out its dummies itself."""
    names = [*names_of(PlanOptions), "world_size"]
    return {name: value for name, value in settings.given().items() if name in names}


def _changed(settings: PlanSettings) -> dict[str, Any]:
    given = _chosen(settings)
    if "cost_weights" in given:
        given["cost_weights"] = _Code(f"vlmpack.{settings.cost_weights!r}")
    return given


def _call(start: str, /, *values: Any, indent: str = "", **named: Any) -> str:
    words = [*map(_literal, values), *(f"{name}={_literal(v)}" for name, v in named.items())]
    if len(line := f"{indent}{start}({', '.join(words)})") <= _LINE:
        return line + "\n"
    return f"{indent}{start}(\n" + "".join(f"{indent}    {w},\n" for w in words) + f"{indent})\n"


def _literal(value: Any) -> str:
    text = repr(value)
    is_plain_string = type(value) is str and "'" not in value and '"' not in value
    return f'"{text[1:-1]}"' if is_plain_string else text
