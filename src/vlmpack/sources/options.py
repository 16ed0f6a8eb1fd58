"""How a source is read: the choices that settle what detection cannot, and the limits."""

import codecs
import dataclasses
import inspect
import math
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from vlmpack.cache import digest
from vlmpack.errors import SettingsError, VlmpackWarning
from vlmpack.sample import Sample
from vlmpack.sources.media.access import RecentImages
from vlmpack.sources.records.fields import (
    CHOICE_FIELDS,
    FIELD_NAMES,
    LAYOUT_NAMES,
    MEDIA_SETTINGS,
    MESSAGE_FIELDS,
    PATH_IN_MARKER,
    ROLES,
    SEVERAL_COLUMNS,
    SWITCH_FIELDS,
    TOOL_ROLES,
    TRAINING_COLUMNS,
    tidy,
)
from vlmpack.sources.storage.files import Storage, absolute

# Raise this when the same file would give other samples, locators or notices.
READER_VERSION = 9

LayoutFunction = Callable[[dict[str, Any]], Sample | Mapping[str, Any] | None]

_ANSWER_RULES = ("majority", "first", "all", "json")
_NOT_IN_KEY = ("storage_options", "shard_cache_gb", "text_only", "token", "video_timeout")
_TYPES: dict[str, tuple[Any, str]] = {
    **dict.fromkeys(("revision", "token", "encoding", "delimiter"), (str, "text, in quotes")),
    "image_root": (str | os.PathLike, "a path or URL, in quotes"),
    "ignore_fields": (Iterable, "a list of names"),
    "storage_options": (Mapping, "a mapping from names to values"),
}


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """Options for reading a source. docs/data-formats.md describes each one."""

    layout: str | LayoutFunction | None = None
    columns: Mapping[str, str | Sequence[str]] | None = None
    only_columns: bool = False
    roles: Mapping[str, str] | None = None
    image_root: str | os.PathLike[str] | None = None
    allow_urls: bool = False
    split: str | None = None
    subset: str | None = None
    revision: str | None = None
    token: str | None = field(default=None, repr=False)
    storage_options: Mapping[str, Any] | None = field(default=None, repr=False)
    encoding: str | None = None
    delimiter: str | None = None
    caption_prompt: str | Sequence[str] = ""
    system: str | None = None
    loss_weight: float = 1.0
    max_pixels: int | None = None
    min_pixels: int | None = None
    tiling: bool | None = None
    fps: float | None = None
    num_frames: int | None = None
    max_frames: int | None = None
    video_max_pixels: int | None = None
    video_min_pixels: int | None = None
    total_pixels: int | None = None
    answers: str | None = None
    join_choices: bool = False
    answer_index: int | None = None
    markers: Sequence[str] = ()
    numbered_markers: bool = False
    min_rating: float | Mapping[str, float] | None = None
    ignore_fields: Sequence[str] = ()
    text_only: bool = False
    image_bits: int | None = None
    max_image_pixels: int = 100_000_000
    max_frame_pixels: int = 40_000_000
    max_video_seconds: int = 6 * 3600
    video_timeout: int = 60
    max_record_bytes: int = 256 << 20
    max_text_bytes: int = 2 << 20
    max_depth: int = 64
    max_unpacked_bytes: int = 256 << 30
    shard_cache_gb: float | None = None

    def __post_init__(self) -> None:
        self._check_types()
        ignored = self.ignore_fields
        names = ignored.split(",") if isinstance(ignored, str) else ignored or ()
        self._set("ignore_fields", tuple(sorted({tidy(name) for name in names})))
        if self.image_root is not None:
            self._set("image_root", absolute(os.fspath(self.image_root)))
        if self.delimiter in ("\\t", "tab"):
            self._set("delimiter", "\t")
        if isinstance(self.layout, str):
            self._set("layout", tidy(self.layout))
            _require_one_of("layout", self.layout, sorted(LAYOUT_NAMES))
        elif self.layout is not None and not callable(self.layout):
            raise SettingsError(f"layout must be a name or a function, not {self.layout!r}.")
        if self.answers is not None:
            _require_one_of("answers", self.answers, _ANSWER_RULES)
        self._set("columns", _checked_columns(self.columns))
        self._set("roles", _checked_roles(self.roles))
        self._set("markers", _checked_markers(self.markers))
        self._check_choices()
        self._check_text_settings()
        self._check_numbers()
        self._check_source_settings()

    def _set(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)

    def _check_types(self) -> None:
        """A recipe's values are whatever YAML took them for."""
        for name, (kinds, wanted) in _TYPES.items():
            if not (getattr(self, name) is None or isinstance(getattr(self, name), kinds)):
                raise SettingsError(f"{name} must be {wanted}.")  # the value may be a secret
        for option in dataclasses.fields(self):
            value = getattr(self, option.name)
            if option.type is bool and isinstance(value, str) and value:  # "false" would be true
                raise SettingsError(f"{option.name} must be true or false, not the text {value!r}.")

    def _check_choices(self) -> None:
        if self.answer_index not in (None, 0, 1):
            raise SettingsError(f"answer_index must be 0 or 1, not {self.answer_index!r}.")
        joined = self.join_choices or "choices" in self.named_columns
        if not joined and (self.answer_index is not None or "hint" in self.named_columns):
            raise SettingsError("answer_index and a 'hint' in columns need join_choices=True.")

    def _check_text_settings(self) -> None:
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\r\n'):
            raise SettingsError(
                f"delimiter must be one character, such as ';' or 'tab', not {self.delimiter!r}."
            )
        if self.encoding is not None:
            try:
                "a".encode(self.encoding)  # unlike a look-up, this refuses codecs such as "zlib"
            except LookupError:
                raise SettingsError(
                    f"encoding {self.encoding!r} is unknown. Use a Python codec name, such as "
                    "'utf-8', 'cp1252' or 'gb18030'."
                ) from None
            self._set("encoding", codecs.lookup(self.encoding).name)

    def _check_numbers(self) -> None:
        sizes = ("max_image_pixels", "max_record_bytes", "max_text_bytes", "max_unpacked_bytes")
        for name in (*sizes, "max_depth", "max_frame_pixels", "max_video_seconds", "video_timeout"):
            value = getattr(self, name)
            if isinstance(value, bool) or not isinstance(value, int) or value < 1:
                raise SettingsError(f"{name} must be a positive integer, not {value!r}.")
        if self.image_bits is not None and self.image_bits not in range(8, 17):
            raise SettingsError(f"image_bits must be from 8 to 16, not {self.image_bits!r}.")
        size = self.shard_cache_gb
        if size is not None and not (isinstance(size, int | float) and size > 0):
            raise SettingsError(f"shard_cache_gb must be a positive number, not {size!r}.")
        rating = self.min_rating
        floors = rating.values() if isinstance(rating, Mapping) else [rating or 0]
        if not all(isinstance(floor, int | float) and math.isfinite(floor) for floor in floors):
            raise SettingsError(
                f"min_rating must be a number, or one for each rating column, not {rating!r}."
            )
        if isinstance(rating, Mapping):
            self._set(
                "min_rating",
                {f"{tidy(k).removesuffix('_ratings')}_ratings": v for k, v in rating.items()},
            )

    def _check_source_settings(self) -> None:
        prompts = self.caption_prompt
        if not isinstance(prompts, str):
            is_list = isinstance(prompts, Sequence) and prompts
            if not is_list or not all(isinstance(prompt, str) for prompt in prompts):
                raise SettingsError(
                    f"caption_prompt must be a text or a list of texts, not {prompts!r}."
                )
            self._set("caption_prompt", tuple(prompts) if len(prompts) > 1 else prompts[0])
        if not isinstance(self.system, str | None):
            raise SettingsError(f"system must be text, not {self.system!r}.")
        if not (isinstance(self.loss_weight, int | float) and 0 < self.loss_weight < math.inf):
            raise SettingsError(f"loss_weight must be above 0, not {self.loss_weight!r}.")
        if type(self.fps) is int:
            self._set("fps", float(self.fps))
        for name, value in self.media_settings.items():
            kind = MEDIA_SETTINGS[name]
            is_valid = type(value) is kind
            if not (is_valid and (kind is bool or 0 < value < math.inf)):
                wanted = {bool: "true or false", int: "a positive integer", float: "above 0"}[kind]
                raise SettingsError(f"{name} must be {wanted}, not {value!r}.")
        if self.fps and self.num_frames:
            raise SettingsError(
                "Give fps or num_frames, not both. max_frames limits what fps gives."
            )

    @cached_property
    def media_settings(self) -> dict[str, Any]:
        given = {name: getattr(self, name) for name in MEDIA_SETTINGS}
        return {name: value for name, value in given.items() if value is not None}

    @cached_property
    def storage(self) -> Storage:
        return Storage(self.storage_options, self.shard_cache_gb)

    @cached_property
    def recent_images(self) -> RecentImages:
        return RecentImages()

    @cached_property
    def named_columns(self) -> dict[str, tuple[str, ...]]:
        """`columns` by standard names, each with the user's one or more fields."""
        named: dict[str, tuple[str, ...]] = {}
        for ours, theirs in (self.columns or {}).items():
            name = FIELD_NAMES.get(ours, ours)
            named[name] = (*named.get(name, ()), *([theirs] if isinstance(theirs, str) else theirs))
        return named

    def facts(self) -> dict[str, str]:
        """The options given that shape the samples, in words that are equal on every machine."""
        facts = {}
        for option in dataclasses.fields(self):
            value = getattr(self, option.name)
            if value != option.default and option.name not in (*_NOT_IN_KEY, "image_root"):
                is_function = callable(value)  # whose repr holds an address
                name = getattr(value, "__name__", type(value).__name__)
                facts[f"{option.name} option"] = name if is_function else repr(value)
        return facts

    def key(self) -> str | None:
        """A digest of all that shapes the samples. None if the layout function has no hash."""
        return self._key

    @cached_property
    def _key(self) -> str | None:
        values = {
            option.name: getattr(self, option.name)
            for option in dataclasses.fields(self)
            if option.name not in _NOT_IN_KEY
        }
        if callable(self.layout):
            values["layout"] = function_key(self.layout)
            if values["layout"] is None:
                return None
        return digest([READER_VERSION, repr(values)])


def with_changes(options: ReadOptions, changes: Mapping[str, Any]) -> ReadOptions:
    """Other options for the same job, which read a hub repository at the same commit."""
    if changes.keys() & {"fps", "num_frames"}:  # a source's way to sample replaces the run's
        changes = {"fps": None, "num_frames": None, **changes}
    changed = dataclasses.replace(options, **changes)
    if not changes.keys() & {"storage_options", "shard_cache_gb"}:
        vars(changed)["storage"] = options.storage
    return changed


def function_key(function: Callable[..., Any]) -> str | None:
    """A hash of a function's code and of the values it refers to."""
    try:
        from datasets.fingerprint import Hasher
    except ImportError:
        warnings.warn(
            "Data with a layout function is measured again on every load, as telling whether the "
            'function changed needs datasets. In vlmpack\'s folder, run: pip install ".[datasets]"',
            VlmpackWarning,
            stacklevel=1,
        )
        return None

    # Pickling names an importable function and leaves its body out, so an edit would go unseen.
    inner = getattr(function, "func", function)
    module = inspect.getmodule(inner if inspect.isroutine(inner) else type(inner))
    try:
        source = inspect.getsource(module) if module and module.__name__ != "__main__" else ""
        return str(Hasher.hash((function, source)))
    except Exception:  # whatever a user's object raises when pickled: it has no stable hash
        return None


def _require_one_of(name: str, value: object, allowed: Sequence[str]) -> None:
    if value not in allowed:
        raise SettingsError(f"{name} must be one of {', '.join(allowed)}, not {value!r}.")


def _checked_pairs(name: str, pairs: object, example: str) -> dict[str, str]:
    if not isinstance(pairs, Mapping) or not all(
        isinstance(word, str) for pair in pairs.items() for word in pair
    ):
        raise SettingsError(f"{name} must map names to names, such as {example}, not {pairs!r}.")
    return {tidy(key): tidy(value) for key, value in sorted(pairs.items())}


def _checked_columns(columns: object) -> dict[str, str | Sequence[str]] | None:
    if not columns:
        return None
    lists: dict[str, Sequence[str]] = {}
    if isinstance(columns, Mapping):
        lists = {k: v for k, v in columns.items() if v and isinstance(v, list | tuple)}
        columns = {ours: theirs for ours, theirs in columns.items() if ours not in lists}
    pairs = _checked_pairs("columns", columns, "{'question': 'my_column'}")
    known = {*FIELD_NAMES, *CHOICE_FIELDS, *MESSAGE_FIELDS, *SWITCH_FIELDS, *TRAINING_COLUMNS}
    if not known.issuperset(pairs) and known.issuperset(pairs.values()):
        pairs = {ours: theirs for theirs, ours in pairs.items()}  # only one way round makes sense
    for ours in pairs:
        _require_one_of("each key of columns", ours, sorted(known))
    for ours, theirs in lists.items():
        several = FIELD_NAMES.get(tidy(ours), tidy(ours)) in SEVERAL_COLUMNS
        if not several or not all(isinstance(name, str) for name in theirs):
            raise SettingsError(
                f"columns can list several names for {', '.join(SEVERAL_COLUMNS)} only, as in "
                f"{{'image': ['before', 'after']}}, not {{{ours!r}: {theirs!r}}}."
            )
    return {**pairs, **{tidy(ours): tuple(map(tidy, lists[ours])) for ours in sorted(lists)}}


def _checked_markers(markers: object) -> tuple[str, ...]:
    texts = [markers] if isinstance(markers, str) else markers or ()
    if not isinstance(texts, Sequence) or not all(map(_is_marker, texts)):
        raise SettingsError(
            "markers must be a list of texts, such as ['<ImageHere>', '<img>{path}</img>'], with "
            f"text on both sides of any {PATH_IN_MARKER}, not {markers!r}."
        )
    return tuple(sorted(set(texts)))


def _is_marker(text: object) -> bool:
    sides = text.split(PATH_IN_MARKER) if isinstance(text, str) else [""]
    return len(sides) <= 2 and all(side.strip() for side in sides)


def _checked_roles(roles: object) -> dict[str, str] | None:
    if not roles:
        return None
    pairs = _checked_pairs("roles", roles, "{'customer': 'user'}")
    for role in pairs.values():
        _require_one_of(
            "each value of roles", role, sorted({*ROLES.values(), *TOOL_ROLES.values()})
        )
    return pairs
