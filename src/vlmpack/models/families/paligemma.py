"""PaliGemma: images and one prompt, which attend both ways, and then one answer."""

from collections.abc import Sequence
from typing import Any

from vlmpack.compat import types_that_leak_here
from vlmpack.errors import SettingsError
from vlmpack.models.attention.isolation import LEAKS_HERE, ModelNeeds
from vlmpack.models.encoding.boxes import BoxStyle
from vlmpack.models.encoding.image_layout import ImageLayout, Picture
from vlmpack.models.families.processor import TiledFamily
from vlmpack.models.families.two_way import typed_arguments
from vlmpack.models.options import EncodeOptions
from vlmpack.models.row_tensors import RowArrays
from vlmpack.sample import ImageSize


class PaliGemmaFamily(TiledFamily):
    name = "paligemma"
    saved_as = ("paligemma", "PaliGemmaFamily")
    follows_forks = True
    has_two_way_prompt = True
    box_style = BoxStyle(extent=1023, y_first=True, box="<loc{:04}>" * 4, point="<loc{:04}>" * 2)
    image_processors = ("SiglipImageProcessor",)
    # Its processor has no chat template, and writes this for a prompt and a suffix.
    own_template = (
        "{% if messages | map(attribute='role') | list != ['user', 'assistant'] %}"
        "{{ raise_exception('PaliGemma takes one question and one answer') }}{% endif %}"
        "{% for part in messages[0].content if part.type == 'image' %}<image>{% endfor %}"
        "{{ bos_token }}{% for message in messages %}"
        "{% for part in message.content if part.type == 'text' %}{{ part.text }}{% endfor %}"
        "{{ eos_token if loop.last else '\\n' }}{% endfor %}"
    )

    def __init__(self, processor: Any, options: EncodeOptions) -> None:
        if options.train_on == "all" or "chat_template" in (options.processor_kwargs or {}):
            raise SettingsError(
                "PaliGemma sees all of its prompt at once, and has one format: leave out "
                "train_on='all' and chat_template"
            )
        super().__init__(processor, options)
        if self.name in types_that_leak_here():
            self.refusal = f"paligemma cannot be packed: {LEAKS_HERE}"
            self.needs = ModelNeeds(refusal=self.refusal)

    def layout(self, size: ImageSize, *, alone: bool) -> ImageLayout:
        return ImageLayout(parts=(self.processor.image_seq_length,))

    def token_arguments(self, rows: RowArrays, pictures: Sequence[Picture]) -> dict[str, Any]:
        return typed_arguments(rows, "token_type_ids", rows.scored)

    def call(self, text: str, images: Sequence[Any], **settings: Any) -> Any:
        """The trial texts and `verify` give an answer with no line break in it."""
        prompt, _, answer = text.rpartition("\n")
        if not images:  # which the processor refuses
            given = {"add_special_tokens": False, "return_token_type_ids": True}
            return self.tokenizer([prompt + "\n"], [answer], return_tensors="pt", **given)
        output = self.processor(
            text=[prompt.replace(self.tokenizer.bos_token, "", 1)],
            suffix=[answer.removesuffix(self.tokenizer.eos_token)],
            images=[list(images)],
            return_tensors="pt",
            **settings,
        )
        return {name: value for name, value in output.items() if name != "labels"}
