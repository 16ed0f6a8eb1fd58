"""The hooks that Axolotl calls."""

import warnings
from copy import deepcopy
from importlib.metadata import version
from typing import Any

from axolotl.integrations.base import BasePlugin, PluginManager
from pydantic import BaseModel

from vlmpack.errors import SettingsError, VlmpackWarning
from vlmpack.integrations.axolotl.settings import load_data, read_settings

_KNOWN_VERSION = "0.21."


class VlmpackArguments(BaseModel):
    vlmpack: dict[str, Any] | None = None


class PackingPlugin(BasePlugin):  # type: ignore[misc]
    """Makes `axolotl train` run on packed rows, images included. In the YAML:

    plugins:
      - vlmpack.integrations.axolotl.PackingPlugin
    """

    # Axolotl's loaders and trainer are imported late, as it patches libraries after `register`.

    def register(self, cfg: Any) -> None:
        if not (found := version("axolotl")).startswith(_KNOWN_VERSION):
            message = (
                f"vlmpack's plugin knows the settings of Axolotl {_KNOWN_VERSION}x, and would not "
                f"notice a conflict with one that is new in {found}."
            )
            warnings.warn(message, VlmpackWarning, stacklevel=1)
        self._written = deepcopy(cfg.to_dict())  # later, defaults look like the user's choices
        self._settings = read_settings(self._written)
        self._processor: Any = None
        self._recorder: Any = None

    def get_input_args(self) -> str:
        return f"{__name__}.VlmpackArguments"

    def load_datasets(self, cfg: Any, preprocess: bool = False) -> Any:
        from axolotl.common.datasets import TrainDatasetMeta
        from axolotl.loaders import load_processor, load_tokenizer

        for name, other in PluginManager.get_instance().plugins.items():
            if other is not self and (
                other.get_trainer_cls(cfg) or other.get_collator_cls_and_kwargs(cfg)
            ):
                raise SettingsError(
                    f"{name} brings a trainer or collator, as vlmpack's plugin does. Use only one."
                )
        processor = tokenizer = load_tokenizer(cfg)
        if cfg.is_multimodal:
            processor = load_processor(cfg, tokenizer)
            if cfg.chat_template:  # Axolotl has given it to the tokenizer alone
                processor.chat_template = tokenizer.chat_template
        train, val = load_data(
            self._written, self._settings, processor, max_tokens=cfg.sequence_len
        )
        self._processor = train.processor
        return TrainDatasetMeta(train_dataset=train, eval_dataset=val)

    def get_trainer_cls(self, cfg: Any) -> type:
        from vlmpack.integrations.axolotl.trainer import trainer_class

        if self._processor is None:
            raise SettingsError(
                "This Axolotl command does not take its data from plugins. Remove vlmpack's "
                "plugin to run it."
            )
        return trainer_class(self._written, self._settings)

    def post_trainer_create(self, cfg: Any, trainer: Any) -> None:
        self._recorder, self._saves = trainer.recorder, trainer.args.should_save

    def post_train(self, cfg: Any, model: Any) -> None:
        if self._saves:  # over Axolotl's, which lacks what `load` changed
            self._processor.save_pretrained(cfg.output_dir)

    def post_train_unload(self, cfg: Any) -> None:
        if self._recorder is not None:
            self._recorder.close()
