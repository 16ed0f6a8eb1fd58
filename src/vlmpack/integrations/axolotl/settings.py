"""An Axolotl configuration in vlmpack's terms. Each data setting is honoured, refused or named."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from vlmpack.data.dataset import Dataset
from vlmpack.data.load import load
from vlmpack.errors import SettingsError, VlmpackWarning
from vlmpack.integrations.axolotl.sources import recipe_of
from vlmpack.integrations.hf_trainer.loaders import LOADER_OPTIONS

_PACKS = "vlmpack chooses the samples of each row"
_LEAKS = "its attention is not known to keep a row's samples apart"
_GENERATES = "it would take a packed row for one sample"
_LABELS = "vlmpack finds each answer and its end from the chat template"
_REFUSED = {
    **dict.fromkeys(
        (
            *("sample_packing", "eval_sample_packing", "batch_flattening", "balance_labels"),
            *("group_by_length", "multipack_real_batches", "sample_packing_sequentially"),
        ),
        _PACKS,
    ),
    **dict.fromkeys(
        (
            *("rl", "reward_model", "process_reward_model", "orpo_alpha", "diffusion_lm"),
            *("pretraining_dataset", "streaming", "preprocess_iterable"),
        ),
        "the plugin does supervised fine-tuning on the files in datasets, and nothing else",
    ),
    **dict.fromkeys(
        (
            *("xformers_attention", "sage_attention", "sdpa_varlen", "flash_attn_d512"),
            *("gemma4_hybrid_attn_impl", "large_head_attention"),
        ),
        _LEAKS,
    ),
    **dict.fromkeys(("do_bench_eval", "do_causal_lm_eval", "generate_samples"), _GENERATES),
    **dict.fromkeys(("eot_tokens", "role_boundaries"), _LABELS),
    **dict.fromkeys(
        ("image_size", "image_resize_algorithm"),
        "the processor resizes the images, and processor_kwargs sets its sizes",
    ),
    **dict.fromkeys(
        (
            *("dataset_exact_deduplication", "dataset_shard_num", "min_sample_len"),
            *("fix_untrained_tokens", "push_dataset_to_hub", "use_pose"),
        ),
        "it works on Axolotl's prepared data set, which is not made",
    ),
    "eval_table_size": _GENERATES,
    "scaling_softmax": "it scales attention by the length of the row, not of the sample",
    "dataloader_drop_last": "every sample is trained on once an epoch",
    "curriculum_sampling": "shuffle: false under vlmpack turns shuffling off",
    "chat_template_kwargs": "the template gets none. Set them in a chat_template_jinja",
    "tokenizer_use_mistral_common": "vlmpack needs a tokenizer with a chat template",
    "trainer_cls": "the plugin brings its own trainer",
    "use_ray": "the plugin is not set up in Ray's workers",
}
_ONE_ONLY = (
    *("context_parallel_size", "sequence_parallel_degree"),
    *("tensor_parallel_size", "expert_parallel_size"),
)
_ATTENTION = ("eager", "sdpa", "flex_attention", *(f"flash_attention_{n}" for n in (2, 3, 4)))
# These change neither what is trained on nor the loss.
_UNUSED = (
    *("dataset_prepared_path", "dataset_keep_in_memory", "num_dataset_shards_to_save"),
    *("shuffle_before_merging_datasets", "pad_to_multiple_of", "sample_packing_bin_size"),
    *("sample_packing_group_size", "sample_packing_eff_est", "sample_packing_mp_start_method"),
)
_OWN_KEYS = ("load", "group_by", "audit")
# The trainer's arguments give the first group. Without varlen, FlashAttention would leak.
_LOADER_KEYS = (LOADER_OPTIONS | {"allow_overlap", "keep_dtype", "packed_attention"}) - {
    *("max_tokens", "batch_size", "grad_accum", "seed", "rank", "world_size", "group"),
    *("varlen", "transform", "cost_weights"),
}


@dataclass(frozen=True, kw_only=True)
class PluginSettings:
    """The YAML's `vlmpack` block. `loading` goes to `load`, and `packing` to the Loaders."""

    loading: dict[str, Any] = field(default_factory=dict)
    packing: dict[str, Any] = field(default_factory=dict)
    group_by: str | None = None
    audit: str | None = None


def read_settings(written: Mapping[str, Any]) -> PluginSettings:
    """`written` is the configuration as the user gave it, before Axolotl adds its defaults."""
    if problems := _problems(written):
        lines = "".join(f"\n- {name}: {why}." for name, why in problems.items())
        raise SettingsError(f"Remove these settings, or vlmpack's plugin:{lines}")
    if unused := [name for name in _UNUSED if written.get(name)]:
        message = f"With vlmpack's plugin these have no effect: {', '.join(unused)}."
        warnings.warn(message, VlmpackWarning, stacklevel=1)
    own = written.get("vlmpack") or {}
    if not isinstance(own, Mapping) or not isinstance(own.get("load") or {}, Mapping):
        raise SettingsError("vlmpack, and load under it, must hold settings, as max_images: 32.")
    for name in own.keys() - {*_OWN_KEYS, *_LOADER_KEYS}:
        known = ", ".join([*_OWN_KEYS, *sorted(_LOADER_KEYS)])
        raise SettingsError(f"vlmpack has no setting {name!r} here. Use: {known}.")
    packing = {name: own[name] for name in own.keys() & _LOADER_KEYS}
    if written.get("pad_to_sequence_len"):
        packing.setdefault("padding", "max_tokens")
    loading = {
        "num_workers": written.get("dataset_num_proc") or written.get("dataset_processes"),
        "train_on": "all" if written.get("train_on_inputs") else "assistant",
        **(own.get("load") or {}),
    }
    return PluginSettings(
        loading=loading,
        packing=packing,
        group_by=own.get("group_by"),
        audit=own.get("audit"),
    )


def _problems(written: Mapping[str, Any]) -> dict[str, str]:
    found = {name: why for name, why in _REFUSED.items() if written.get(name)}
    for name in _ONE_ONLY:
        if (written.get(name) or 1) != 1:
            found[name] = "the plugin gives every process whole rows of its own"
    if (attention := written.get("attn_implementation")) not in (None, *_ATTENTION):
        found["attn_implementation"] = f"with {attention}, {_LEAKS}. Use {', '.join(_ATTENTION)}"
    if written.get("eval_sequence_len") not in (None, written.get("sequence_len")):
        found["eval_sequence_len"] = "evaluation rows are as long as sequence_len"
    if written.get("excess_length_strategy") not in (None, "drop"):
        found["excess_length_strategy"] = (
            "long samples can only be dropped. To shorten them between exchanges, give "
            "load: {overlong: cut} under vlmpack"
        )
    return found


def load_data(
    written: Mapping[str, Any], settings: PluginSettings, processor: Any, *, max_tokens: int
) -> tuple[Dataset, Dataset | None]:
    """The train set, and the eval set that `test_datasets` or `val_set_size` asks for."""
    options = dict(settings.loading)
    if written.get("excess_length_strategy") == "drop":
        options.setdefault("overlong", "skip")
    if options.get("overlong"):
        options |= {"max_tokens": max_tokens, "max_images": settings.packing.get("max_images")}
    data = load(recipe_of(written, "datasets", options), processor, **options)
    if written.get("test_datasets"):
        return data, load(recipe_of(written, "test_datasets", options), processor, **options)
    if not (size := float(written.get("val_set_size") or 0)):
        return data, None
    how: dict[str, Any] = {"eval_fraction": size} if size < 1 else {"eval_size": int(size)}
    return data.split(**how, seed=int(written.get("seed") or 0), group_by=settings.group_by)
