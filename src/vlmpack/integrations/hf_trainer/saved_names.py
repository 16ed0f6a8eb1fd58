"""Let a model load a checkpoint that has the published names of its weights.

transformers renames the weights of Qwen2-VL, LLaVA and others as it loads them, and saves them
under their old names. Trainer reads a checkpoint without renaming and skips the names that the
model lacks, so a resumed run would go on from the untrained weights.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from vlmpack.errors import ResumeError
from vlmpack.integrations.parallel import shards_model


@contextmanager
def accepting_saved_names(trainer: Any, model: Any) -> Iterator[None]:
    # DeepSpeed and FSDP resume from files of their own, and PEFT loads its adapters itself.
    if shards_model(trainer) or not isinstance(model, PreTrainedModel):
        yield
        return
    with model.register_load_state_dict_pre_hook(_rename):
        yield


def _rename(model: Any, loaded: dict[str, Any], prefix: str, *_: Any) -> None:
    known = {prefix + name for name, _ in model.named_parameters(remove_duplicate=False)}
    known |= {prefix + name for name, _ in model.named_buffers(remove_duplicate=False)}
    if loaded.keys() <= known:
        return
    weights = model.state_dict()
    names = {id(weight): name for name, weight in weights.items()}
    for saved, weight in revert_weight_conversion(model, dict(weights)).items():
        if saved in weights or prefix + saved not in loaded:
            continue
        value = loaded.pop(prefix + saved)
        if id(weight) in names:
            loaded[prefix + names[id(weight)]] = value
        elif not torch.equal(value.to(weight), weight):
            raise ResumeError(
                f"Trainer cannot load {saved} from the checkpoint, since transformers splits or "
                "joins that weight as it saves. Make the model with from_pretrained on the "
                "checkpoint's folder. To resume, give that folder to train as well."
            )
