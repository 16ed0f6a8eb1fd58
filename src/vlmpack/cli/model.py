"""Load the model that a command's flags name. It imports torch, so import it on use."""

from typing import Any

import torch
import transformers

from vlmpack.errors import SettingsError
from vlmpack.models.attention.packed import use_packed_attention
from vlmpack.models.pretrained import auto_class

_DTYPES = ("auto", "float32", "bfloat16", "float16")


def load_model(name: str, *, attention: str | None, dtype: str, device: str | None) -> Any:
    if dtype not in _DTYPES:
        raise SettingsError(f"--dtype must be one of {', '.join(_DTYPES)}, not {dtype!r}.")
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise SettingsError(f"--device {device} cannot be used here: {error}") from error
    library: Any = transformers
    try:
        config = library.AutoConfig.from_pretrained(name, trust_remote_code=False)
        auto = auto_class(config)
        chosen = {} if attention in (None, "packed") else {"attn_implementation": attention}
        model = auto.from_pretrained(name, dtype=dtype, trust_remote_code=False, **chosen)
    except Exception as error:  # each file format's library has errors of its own
        raise SettingsError(
            f"Cannot load the model {name!r}. --model takes a name on the hub or a folder written "
            f"by save_pretrained; for any other, call vlmpack.verify from Python. {error}"
        ) from error
    model.to(device)
    return use_packed_attention(model) if attention == "packed" else model
