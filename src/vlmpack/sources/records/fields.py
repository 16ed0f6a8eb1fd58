"""The names that records use for their fields and roles."""

import re
import unicodedata
from collections.abc import Container

from vlmpack.sample import AUDIO, IMAGE, VIDEO

# Each field's standard name, and its aliases. If a record has several, the earliest here wins.
ALIASES = {
    "texts": ("texts",),
    "messages": ("messages", "conversations", "conversation", "contents"),
    "images": (
        *("images", "image", "file_name", "file_names", "image_path", "image_paths", "image_file"),
        *("image_url", "image_urls", "img", "img_path", "filename", "filepath", "file_path"),
        *("image_filename", "image_file_name"),
    ),
    "videos": ("videos", "video", "video_url", "video_path", "video_file"),
    "audios": ("audios", "audio", "audio_url", "input_audio"),
    "system": ("system", "system_prompt", "system_instruction", "systeminstruction"),
    "history": ("history",),
    "question": ("question", "query", "prompt", "instruction", "questions", "problem"),
    "input": ("input",),
    "answer": (
        *("answer", "response", "completion", "output", "multiple_choice_answer", "answers"),
        "solution",
    ),
    "caption": ("caption", "captions", "text", "txt"),
}
FIELD_NAMES = {alias: name for name, aliases in ALIASES.items() for alias in aliases}
MEDIA_FIELDS = {IMAGE: "images", VIDEO: "videos", AUDIO: "audios"}
# The types of a message's parts that hold a clip, and the keys that they hold it under.
PART_TYPES = {VIDEO: ("video", "videos", "video_url", "input_video"), AUDIO: ALIASES["audios"]}

# These are added to a question.
CHOICE_FIELDS = {
    "choices": ("choices", "options"),
    "hint": ("hint",),
    "context": ("context", "passage"),
}
# These have no aliases, but `columns` may name other fields for them.
STRETCH_FIELDS = ("video_start", "video_end", "audio_start", "audio_end")
TRAINING_COLUMNS = ("tools", "chosen", "rejected", "loss_weight", *STRETCH_FIELDS)
# For these, `columns` may list several fields, which are all read.
SEVERAL_COLUMNS = ("images", "input", "choices")

MESSAGE_FIELDS = {"role": ("role", "from"), "content": ("content", "value", "text", "parts")}
# More ways in which a turn switches its loss: on where "training" is true, off where "masked" is.
SWITCH_FIELDS = {
    "training": ("training", "trainable", "compute_loss", "loss_mask", "step_loss_mask"),
    "masked": ("masked", "is_masked", "no_loss", "skip_loss", "ignore_loss"),
}

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot"), "assistant"),
}
TOOL_CALL = "tool_call"  # a message that holds only a call, which is read into an answer
TOOL_ROLES = {
    **dict.fromkeys(("function_call", "tool_call"), TOOL_CALL),
    **dict.fromkeys(("tool", "function", "observation", "tool_response"), "tool"),
}
PRETRAIN_ROLE = "pretrain"  # XTuner's
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
IMAGE_SETTINGS: dict[str, type] = {"max_pixels": int, "min_pixels": int, "tiling": bool}
VIDEO_SETTINGS: dict[str, type] = {
    "fps": float,
    **dict.fromkeys(("num_frames", "max_frames", "total_pixels"), int),
    **dict.fromkeys(("video_max_pixels", "video_min_pixels"), int),
}
MEDIA_SETTINGS = IMAGE_SETTINGS | VIDEO_SETTINGS
WITH_TRACKS = "use_audio_in_video"

# A layout name narrows detection to these shapes, each named for the field that marks it.
ALL_SHAPES = ("messages", "texts", "question", "caption")
LAYOUT_NAMES = {
    **dict.fromkeys(("cauldron", "the_cauldron", "finevision"), ("texts",)),
    **dict.fromkeys(("llava", "qwen_vl", "internvl", "openai", "messages"), ("messages",)),
    **dict.fromkeys(("sharegpt", "swift", "ms_swift", "trl"), ("messages", "question")),
    **dict.fromkeys(("vqa", "alpaca"), ("question",)),
    "caption": ("caption",),
    **dict.fromkeys(("document", "pretrain", "obelics"), ("document",)),
    "webdataset": ALL_SHAPES,
}

# Why the user's own settings leave a record out. Such records do not count as bad.
RATED_TOO_LOW = "rated too low"
LEFT_OUT_BY_FUNCTION = "left out by the layout function"
IN_ANOTHER_SPLIT = "in another split"
FILTERED = frozenset((RATED_TOO_LOW, LEFT_OUT_BY_FUNCTION, IN_ANOTHER_SPLIT))

# In a marker, this stands for the path of an image.
PATH_IN_MARKER = "{path}"

IMAGE_EXTENSIONS = (
    *("jpg", "jpeg", "jfif", "png", "webp", "gif", "bmp", "tif", "tiff", "avif", "ppm", "pgm"),
    *("jp2", "heic"),
)
EXTENSIONS = {
    IMAGE: IMAGE_EXTENSIONS,
    VIDEO: ("mp4", "m4v", "mov", "mkv", "webm", "avi", "flv", "wmv", "mpg", "mpeg", "ogv", "3gp"),
    AUDIO: ("wav", "flac", "mp3", "ogg", "opus", "m4a", "aac", "oga", "aiff", "aif", "wma", "sph"),
}
KIND_OF_EXTENSION = {extension: kind for kind, own in EXTENSIONS.items() for extension in own}

_SEPARATORS = re.compile(r"[\s-]+")


def base_name(path: str) -> str:
    """The last part of a path that a record gives, which may have been written on Windows."""
    return path.replace("\\", "/").rpartition("/")[2]


def extension_of(name: str) -> str:
    return (name.partition("?")[0] if "://" in name else name).rpartition(".")[2].lower()


def kind_of_name(name: str) -> str | None:
    """The kind of media that a file's extension stands for."""
    return KIND_OF_EXTENSION.get(extension_of(name)) if "." in name else None


def has_media(names: Container[str]) -> bool:
    return any(name in names for name in MEDIA_FIELDS.values())


def natural(name: str) -> tuple[list[str | int], str]:
    """A sort key that puts shard-2 before shard-10."""
    pieces = re.split(r"([0-9]{1,18})", name)
    return [int(piece) if odd % 2 else piece for odd, piece in enumerate(pieces)], name


def tidy(name: object) -> str:
    """A header or role name in lower case, with `_` for spaces and hyphens."""
    text = str(name)
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).replace("\ufeff", "")
    text = text.lower()
    return text if text.isidentifier() else _SEPARATORS.sub("_", text.strip())
