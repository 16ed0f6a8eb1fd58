"""The options of `vlmpack train`, by TRL's names wherever TRL has one."""

from typing import Literal

from vlmpack.errors import SettingsError
from vlmpack.options import Count, CountOrZero, Options, Positive, Share, Texts, option

REWARDED = ("grpo", "rloo")


class ModelOptions(Options):
    """Model"""

    model: str = option("", "A model's name on the hub, or its folder.")
    model_revision: str | None = option(None, "The model's branch, tag or commit.")
    dtype: Literal["float32", "bfloat16", "float16", "auto"] | None = option(
        None,
        "The type of the model's weights.",
        unset="`bfloat16` under a LoRA where the GPU has it, else `float32`",
    )
    attn_implementation: str | None = option(
        None, "One of transformers' attention functions.", unset="the fastest that is exact"
    )
    freeze_vision_tower: bool = option(
        True, "Train the language model only, and not the vision tower or its projector."
    )
    use_peft: bool = option(True, "Train a LoRA, and not the model's own weights.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.model:
            raise SettingsError("Give --model, a model's name on the hub or its folder.")


class LoraOptions(Options):
    """LoRA"""

    lora_r: Count = option(16, "The rank.")
    lora_alpha: Positive = option(32, "Updates are scaled by this over the rank.")
    lora_dropout: Share = option(0.0, "The dropout on the LoRA's inputs.")
    lora_target_modules: Texts = option((), "The layers to adapt.", unset="all linear layers")
    lora_modules_to_save: Texts = option((), "Layers to train in full and save with the LoRA.")


class RunOptions(Options):
    """Training"""

    method: Literal["sft", "dpo", "grpo", "rloo"] | None = option(
        None, "How to train.", unset="`grpo` with rewards, `dpo` for preference pairs, else `sft`"
    )
    reward_funcs: Texts = option(
        (), "Reward functions, each as `file.py:name`, `module.name` or a name in `trl.rewards`."
    )
    eval_data: str | None = option(None, "Evaluate on this, and hold nothing out of DATA.")
    eval_split: str | None = option(None, "Evaluate on this split of `eval_data`, or of DATA.")
    allow_overlap: bool = option(False, "Evaluate even on samples that are also trained on.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.method is not None and (self.method in REWARDED) != bool(self.reward_funcs):
            raise SettingsError(
                "--method grpo and rloo need --reward-funcs, such as rewards.py:is_correct, and no "
                "other method takes them."
            )


class ConfigOptions(Options):
    """Training

    The fields of TRL's configs that most runs set. Any other is taken too.
    """

    output_dir: str = option("trainer_output", "The folder for the result and the checkpoints.")
    num_train_epochs: Positive = option(3, "The passes over the data.")
    max_steps: Count | None = option(None, "Train for this many steps instead.")
    learning_rate: Positive | None = option(
        None,
        "The peak learning rate.",
        unset="with a LoRA 1e-4 for SFT, else 1e-5; without, 2e-5 and 1e-6",
    )
    per_device_train_batch_size: Count | None = option(
        None,
        "The samples in a forward pass on one GPU. With `max_tokens`, the rows.",
        unset="8 samples, or 1 row",
    )
    gradient_accumulation_steps: Count = option(1, "The forward passes in an optimizer step.")
    seed: CountOrZero = option(0, "The seed of the split, the order and the LoRA's first weights.")
    resume_from_checkpoint: str | bool | None = option(
        None,
        "Go on from this checkpoint, even if options have changed.",
        unset="the last whole one in `output_dir`",
    )
