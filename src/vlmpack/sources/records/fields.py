"""The names that records use for their fields and roles."""

import re
import unicodedata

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

# These are added to a question.
CHOICE_FIELDS = {
    "choices": ("choices", "options"),
    "hint": ("hint",),
    "context": ("context", "passage"),
}
# These have no aliases, but `columns` may name other fields for them.
STRETCH_FIELDS = ("video_start", "video_end")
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

VIDEO_EXTENSIONS = (
    *("mp4", "m4v", "mov", "mkv", "webm", "avi", "flv", "wmv", "mpg", "mpeg", "ogv", "3gp"),
)

AUDIO_EXTENSIONS = ("wav", "mp3", "flac", "ogg", "m4a")

_SEPARATORS = re.compile(r"[\s-]+")


def extension_of(name: str) -> str:
    return (name.partition("?")[0] if "://" in name else name).rpartition(".")[2].lower()


def is_video_name(name: str) -> bool:
    return "." in name and extension_of(name) in VIDEO_EXTENSIONS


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
