"""Voxtral against mistral-common, which writes its conversations in place of a chat template."""

import base64
import json
from pathlib import Path

import pytest
import torch
import transformers as tf
from support import chats, recordings
from support.tiny_audio import VOXTRAL_TOKENS

import vlmpack

mistral_common = pytest.importorskip("mistral_common", reason="Voxtral's own tokenizer needs it")
pytest.importorskip("soundfile", reason="mistral-common reads audio with it")


@pytest.fixture(scope="module")
def processor(tmp_path_factory):
    """On the first words of the vocabulary that mistral-common ships."""
    tekken = json.loads(
        (Path(mistral_common.__file__).parent / "data/tekken_240911.json").read_text()
    )
    names = VOXTRAL_TOKENS | {0: "<unk>", 1: "<s>", 11: "<pad>", 19: "[TOOL_CONTENT]"}
    names |= {5: "[AVAILABLE_TOOLS]", 6: "[/AVAILABLE_TOOLS]", 7: "[TOOL_RESULTS]"}
    names |= {8: "[/TOOL_RESULTS]", 9: "[TOOL_CALLS]", 14: "[PREFIX]", 15: "[MIDDLE]"}
    names |= {16: "[SUFFIX]", 34: "[TRANSCRIBE]"}
    frames = {"num_mel_bins": 128, "hop_length": 160, "window_size": 400}
    audio = {"sampling_rate": chats.RATE, "frame_rate": 12.5, "chunk_length_s": 30.0}
    sizes = {"version": "v7", "default_vocab_size": 3000, "default_num_special_tokens": 40}
    own = {
        "config": tekken["config"] | sizes,
        "vocab": tekken["vocab"][:2960],
        "special_tokens": [
            {"rank": at, "token_str": names.get(at, f"<SPECIAL_{at}>"), "is_control": True}
            for at in range(40)
        ],
        "audio": audio | {"audio_encoding_config": frames},
    }
    path = tmp_path_factory.mktemp("voxtral") / "tekken.json"
    path.write_text(json.dumps(own))
    tokenizer = tf.MistralCommonBackend(path, mode="finetuning")
    return tf.VoxtralProcessor(tf.WhisperFeatureExtractor(feature_size=128), tokenizer)


@pytest.mark.parametrize(
    "turns",
    [
        [("user", [9_000, "What is said?"]), ("assistant", ["The cat. "])],
        [("user", ["Hear", 480_001, "this"]), ("assistant", ["Non"])],
        [("user", ["Hi"]), ("user", ["you", 300]), ("assistant", ["Hi."])] * 2,
        [("system", ["Be brief."]), ("user", ["Hi"]), ("assistant", ["Hi."])],
        [("user", [480_000, 16_000]), ("assistant", ["图"])],
    ],
)
def test_ids_and_features_are_those_of_apply_chat_template(processor, turns, tmp_path):
    def messages(audio):
        def part(each):
            if isinstance(each, str):
                return {"type": "text", "text": each}
            return {
                "type": "audio",
                **audio(Path(recordings.write(tmp_path / f"{each}.wav", each))),
            }

        return [{"role": role, "content": list(map(part, parts))} for role, parts in turns]

    expected = processor.apply_chat_template(
        messages(lambda path: {"base64": base64.b64encode(path.read_bytes()).decode()})
    )
    records = [{"messages": messages(lambda path: {"audio": str(path)})}]
    found = vlmpack.load(records, processor).sample(0)
    assert torch.equal(found["input_ids"], expected["input_ids"])
    torch.testing.assert_close(found.get("input_features"), expected.get("input_features"))
