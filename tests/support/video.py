"""Real video files whose frames show their own numbers, and tiny models that take video."""

import copy
from fractions import Fraction
from functools import cache

import av
import numpy as np
import transformers as tf
from support import tiny
from support.tiny_parts import SQUARE

_QWEN = "<|vision_start|><|video_pad|><|vision_end|>"
_BITS = 8


def _qwen2():
    return tf.Qwen2VLVideoProcessor(
        patch_size=4, size={"shortest_edge": 16 * 16, "longest_edge": 24 * 24}
    )


def _qwen3():
    return tf.Qwen3VLVideoProcessor(
        patch_size=4, size={"shortest_edge": 32 * 32, "longest_edge": 64 * 64}
    )


def _smolvlm():
    sampling = {"fps": 2, "max_frames": 6, "video_size": {"longest_edge": 96}}
    return tf.SmolVLMVideoProcessor(max_image_size={"longest_edge": 32}, video_sampling=sampling)


def _gemma4(kind="Gemma4"):
    return getattr(tf, f"{kind}VideoProcessor")(patch_size=2, pooling_kernel_size=2, num_frames=3)


# What the template writes for a video, and the video processor.
_VIDEO = {
    "smolvlm2": ("<video>", _smolvlm),
    "qwen2-vl": (_QWEN, _qwen2),
    "qwen2.5-vl": (_QWEN, _qwen2),
    "qwen3-vl": (_QWEN, _qwen3),
    "qwen3.5": (_QWEN, _qwen3),
    "llava-onevision": ("<video>", lambda: tf.LlavaOnevisionVideoProcessor(size=SQUARE)),
    "internvl": ("<video>\n", lambda: tf.InternVLVideoProcessor(size=SQUARE)),
    "gemma4": ("<|video|>", _gemma4),
    "gemma4-two-way": ("<|video|>", _gemma4),
    "gemma4-unified": ("<|video|>", lambda: _gemma4("Gemma4Unified")),
}
# In that version Gemma 4's own forward drops an argument, and raises on every video.
_BROKEN = ("gemma4", "gemma4-two-way", "gemma4-unified") if tf.__version__ == "5.20.1" else ()
FAMILIES = tuple(name for name in _VIDEO if name in tiny.FAMILIES and name not in _BROKEN)


@cache
def _built(name):
    processor, model = tiny.build(name)
    text, make = _VIDEO[name]
    processor.video_processor = make()
    written = f"else {text!r} if part.type == 'video' else part.text"
    processor.chat_template = processor.chat_template.replace("else part.text", written)
    return processor, model


def processor(name):
    return _built(name)[0]


def model(name):
    return copy.deepcopy(_built(name)[1])


def numbered_frame(number, width=64, height=48):
    """Stripes for the number's bits, above a band that is red on the left and blue on the right."""
    bits = (number >> np.arange(width) * _BITS // width) & 1
    frame = np.empty((height, width, 3), np.uint8)
    frame[:] = (40 + 170 * bits)[None, :, None]
    frame[height // 2 :, : width // 2], frame[height // 2 :, width // 2 :] = (
        (200, 0, 0),
        (0, 0, 200),
    )
    return frame


def number_of(frame):
    height, width = frame.shape[:2]
    stripes = frame[height // 4, (2 * np.arange(_BITS) + 1) * width // (2 * _BITS), 1] > 128
    return int(stripes @ (1 << np.arange(_BITS)))


def write(path, frames=12, rate=4, *, size=(64, 48), codec="libx264", times=None, **more):
    """`times` are in milliseconds. `more` has options, muxing, prepare(stream), first and sound."""
    with av.open(str(path), "w", container_options=more.get("muxing")) as container:
        stream = container.add_stream(codec, rate=rate, options=more.get("options"))
        stream.width, stream.height = size
        stream.pix_fmt = "rgb8" if codec == "gif" else "yuv420p"
        if times:
            stream.codec_context.time_base = stream.time_base = Fraction(1, 1000)
        more.get("prepare", id)(stream)
        sound = more.get("sound") and container.add_stream("aac", rate=8000, layout="mono")
        for number in range(len(times) if times else frames):
            pixels = numbered_frame(more.get("first", 0) + number, *size)
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts = times[number] if times else number
            frame.time_base = Fraction(1, 1000) if times else 1 / Fraction(rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
        if sound:
            add_silence(container, sound)
    return str(path)


def damage_packet(path, number):
    with av.open(str(path)) as container:
        packet = list(container.demux())[number]
    with open(path, "r+b") as file:
        file.seek(packet.pos)
        file.write(bytes(packet.size))


def add_silence(container, stream):
    silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000), np.float32), "fltp", "mono")
    silence.sample_rate = 8000
    container.mux([*stream.encode(silence), *stream.encode()])


def read(path):
    """Every frame, by PyAV alone, and transformers' metadata."""
    with av.open(str(path)) as container:
        rate = float(container.streams.video[0].average_rate)
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
    return frames, {"total_num_frames": len(frames), "fps": rate, "duration": len(frames) / rate}


def record(videos, question="What is it?", answer="A circle.", **more):
    turns = [("user", "<video>" * len(videos) + question), ("assistant", answer)]
    messages = [{"role": role, "content": text} for role, text in turns]
    return {"videos": list(videos), "messages": messages, **more}
