"""The models that take audio and no images: Qwen2-Audio and Voxtral."""

from collections.abc import Sequence
from typing import Any

import torch

from vlmpack.compat import fast_mistral_tokenizer
from vlmpack.models.families.audio import AudioRules
from vlmpack.models.families.self_check import compare_audio, compare_with_processor
from vlmpack.models.families.whisper_audio import Qwen2Audio, VoxtralAudio
from vlmpack.models.family import Family
from vlmpack.models.options import EncodeOptions

# What mistral-common writes, as Voxtral has no template. Texts in a row are joined by a blank line.
_VOXTRAL_TEMPLATE = (
    "{% if 'system' in messages | map(attribute='role') and messages | map(attribute='content') "
    "| sum(start=[]) | selectattr('type', 'eq', 'audio') | list %}"
    "{{ raise_exception('Voxtral takes no system prompt beside audio') }}{% endif %}"
    "<s>{% set last = namespace(is_text=false) %}{% for message in messages %}"
    "{% set marks = {'system': ['[SYSTEM_PROMPT]', '[/SYSTEM_PROMPT]'], "
    "'user': ['[INST]', '[/INST]'], 'assistant': ['', '</s>']}[message.role] %}"
    "{% if not (message.role == 'user' and loop.previtem and loop.previtem.role == 'user') %}"
    "{{ marks[0] }}{% set last.is_text = false %}{% endif %}"
    "{% for part in message.content if part.type != 'text' or part.text %}"
    "{% if part.type == 'audio' %}[AUDIO]{% elif part.type == 'text' %}"
    "{{ '\\n\\n' if last.is_text }}"
    "{{ part.text.rstrip(' ') if message.role == 'assistant' else part.text }}{% endif %}"
    "{% set last.is_text = part.type == 'text' %}{% endfor %}"
    "{% if not (message.role == 'user' and loop.nextitem and loop.nextitem.role == 'user') %}"
    "{{ marks[1] }}{% endif %}{% endfor %}"
)


class Qwen2AudioFamily(Family):
    name = "qwen2-audio"
    saved_as = ("qwen2-audio", "Qwen2AudioFamily")
    audio_rules: type[AudioRules] = Qwen2Audio
    keeps_logits = False

    def __init__(self, processor: Any, options: EncodeOptions) -> None:
        self.processor, self.audio = processor, self.audio_rules(processor)
        super().__init__(fast_mistral_tokenizer(processor.tokenizer), options, processor=processor)
        compare_with_processor(self, processor, (), is_known=False)

    def check_media(self, kind: str) -> None:
        if kind in self.token_ids:
            compare_audio(self)

    def call(self, text: str, images: Sequence[Any], **settings: Any) -> Any:
        return self.processor(text=[text], return_tensors="pt", **settings)


class VoxtralFamily(Qwen2AudioFamily):
    name = "voxtral"
    saved_as = ("voxtral", "VoxtralFamily")
    audio_rules = VoxtralAudio
    keeps_logits = True

    def __init__(self, processor: Any, options: EncodeOptions) -> None:
        if not getattr(processor, "chat_template", None):
            self.own_template = _VOXTRAL_TEMPLATE
        super().__init__(processor, options)

    def call(self, text: str, images: Sequence[Any], **settings: Any) -> Any:
        """The processor takes audio only from files, through mistral-common. This is its part."""
        extractor, token = self.processor.feature_extractor, self.audio.token
        how = {"padding": True, "truncation": False, "pad_to_multiple_of": extractor.n_samples}
        how |= {"sampling_rate": extractor.sampling_rate, "return_tensors": "pt"}
        clips = [
            self.processor._retrieve_input_features([clip], extractor.nb_max_frames, **how)
            for clip in settings.get("audio", ())
        ]
        text, *rest = text.split(token)
        for windows, after in zip(clips, rest, strict=True):
            mark, count = self.audio.parts(len(windows) * self.audio.tokens(1))
            text += mark + token * count + after
        found = dict(super(Qwen2AudioFamily, self).call(text, ()))
        return found | ({"input_features": torch.cat(clips)} if clips else {})
