"""Annotation files whose records lie in several tables: COCO captions, VQA and Karpathy's."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from vlmpack.cache import digest
from vlmpack.errors import BadRecordError, DataError
from vlmpack.notices import Notice
from vlmpack.sample import Sample
from vlmpack.sources.containers.coco_images import CocoImages
from vlmpack.sources.containers.converted_shard import Converted, ConvertedShard
from vlmpack.sources.containers.json_keys import beside_records
from vlmpack.sources.containers.json_shard import JsonShard
from vlmpack.sources.options import ReadOptions
from vlmpack.sources.records.fields import FIELD_NAMES, tidy
from vlmpack.sources.records.values import brief
from vlmpack.sources.shard import Locator
from vlmpack.sources.splits import splits_inside
from vlmpack.sources.storage.files import FileInfo

_IMAGE = "__image__"  # its usual folder, then the names that it may have
_COCO_FOLDER = re.compile(r"(train|val|test)(?:-dev)?(20\d\d)")
_VQA_HALF = re.compile(r"openended_|multiplechoice_|questions?|annotations?")


def annotation_form(file: JsonShard) -> str | None:
    """Which of these forms a file has, if any, by the first entry of its tables."""
    for table, entry in file.first_entries():
        fields = {FIELD_NAMES.get(tidy(key)) for key in entry} - {None}
        if table == "images" and "sentences" in entry:
            return "karpathy"
        if table == "images" and "id" in entry and fields == {"images"}:
            return "coco"
        if table == "annotations" and "image_id" in entry and fields == {"caption"}:
            return "coco"
        if {"image_id", "question_id"} <= entry.keys():
            if table == "questions" and fields == {"question"}:
                return "questions"
            if table == "annotations" and fields == {"answer"}:
                return "answers"
    return None


def vqa_pair_name(path: str) -> str:
    """What the names of a question file and its annotation file have in common."""
    return _VQA_HALF.sub("", os.path.basename(path).lower())


class _TablesShard(ConvertedShard):
    """`_tables` are the file, and for VQA the other half of the pair."""

    _counted = "caption"

    def __init__(self, options: ReadOptions, *files: FileInfo) -> None:
        super().__init__(files[0], options)
        self._files = files
        self._tables = [JsonShard(file, options) for file in files]
        self._images = CocoImages(self.name, options)

    def _content_name(self) -> str:
        names = [table._content_name() for table in self._tables]
        return repr((names, self._options.split, self._options.answers))

    def key(self) -> str | None:
        key = super().key()
        return key and digest([key, self._images.key()])

    def place(self, locator: Locator) -> str:
        return f"{self.name}, {self._counted} {locator.line}"

    def _rows(self, file: JsonShard, *tables: str) -> Iterator[tuple[str, dict[str, Any]]]:
        """The entries of the named tables, each with its table. Other keys get a notice."""
        passed: set[str] = set()
        for span in file.keyed_spans():
            if span.key in tables:
                yield span.key, file.parse(span)
            elif span.key not in passed:
                passed.add(span.key)
                self._note(*beside_records(span))

    def _note_uncaptioned(self, names: list[Any]) -> None:
        if names:
            message = "The file lists images that have no caption, which are not read."
            example = f"{len(names):,} in all, such as {brief(names[0])}"
            self._note(Notice("uncaptioned", message, example))

    def _from_record(self, record: dict[str, Any]) -> Sample:
        folder, *names = record.pop(_IMAGE)
        return self._reader.sample({"image": self._images.path(folder, names), **record})


class CocoShard(_TablesShard):
    """One record for each caption."""

    def _records(self) -> Converted:
        images: dict[str, dict[str, Any]] = {}
        captions: list[dict[str, Any]] = []
        for table, entry in self._rows(self._tables[0], "images", "annotations"):
            if table == "images":
                if images.setdefault(_id(entry.get("id")), entry) != entry:
                    raise DataError(f"{self.name}: two images have the id {entry.get('id')!r}.")
            elif captions or "caption" in entry or "bbox" not in entry:
                captions.append(entry)
            else:
                break  # a detection file, which may be large
        if not any("caption" in entry for entry in captions):
            raise DataError(
                f"{self.name} lists images, and no captions for them. Pass a caption file, such "
                "as captions_train2017.json."
            )
        used = {_id(caption.get("image_id")) for caption in captions}
        self._note_uncaptioned([i.get("file_name", n) for n, i in images.items() if n not in used])
        for number, caption in enumerate(captions):
            image_id = caption.get("image_id")
            image = dict(images.get(_id(image_id), {}))
            name = image.pop("file_name", None) or image.pop("filename", None)
            folder = _coco_folder(name, image.get("coco_url"), os.path.basename(self.name))
            if name or not images:
                names = [str(name)] if name else _names_by_id(image_id, folder)
                yield number, image | caption | {_IMAGE: [folder, *names]}
            else:
                detail = f"'images' gives no file_name for the id {brief(image_id)}."
                yield number, BadRecordError("missing image", detail)


class KarpathyShard(_TablesShard):
    """One record for each sentence of the chosen split."""

    def _records(self) -> Converted:
        images = [entry for _, entry in self._rows(self._tables[0], "images")]
        sizes = Counter(str(image.get("split")) for image in images)
        if sizes.keys() != {"None"}:
            chosen, notices = splits_inside(self.name, sizes, self._options.split)
            self._note(*notices)
            images = [image for image in images if str(image.get("split")) in chosen]
        self._note_uncaptioned([i.get("filename") for i in images if not i.get("sentences")])
        number = 0
        for image in images:
            name = image.pop("filename", None) or image.pop("file_name", None)
            where = [str(image.pop("filepath", None) or ""), str(name)]
            sentences = image.pop("sentences", None) or []
            for sentence in sentences if isinstance(sentences, list) else [sentences]:
                fields = dict(sentence) if isinstance(sentence, dict) else {"raw": sentence}
                caption = fields.pop("raw", None)
                fields.pop("tokens", None)  # the same words again
                yield number, image | fields | {"caption": caption, _IMAGE: where}
                number += 1


class VqaShard(_TablesShard):
    """One record for each question, joined to its annotation by `question_id`."""

    _counted = "question"

    def __init__(self, options: ReadOptions, questions: FileInfo, answers: FileInfo) -> None:
        super().__init__(options, questions, answers)
        self.size_bytes += answers.size

    def _records(self) -> Converted:
        answers = self._answers()
        questions = [entry for _, entry in self._rows(self._tables[0], "questions")]
        if unasked := answers.keys() - {_id(entry.get("question_id")) for entry in questions}:
            message = "Annotations whose question is not in the question file are not read."
            example = f"{len(unasked):,} in all, such as question_id {min(unasked)}"
            self._note(Notice("unasked", message, example))
        hints = [self._tables[0].top_level_text(key) for key in ("data_subtype", "data_type")]
        hints += [os.path.basename(file.path) for file in self._files]
        folder, abstract = _coco_folder(*hints), "abstract" in str(hints)
        for number, question in enumerate(questions):
            image_id, question_id = question.get("image_id"), question.get("question_id")
            answer = answers.get(_id(question_id))
            if answer is None or _id(answer.get("image_id")) != _id(image_id):
                detail = (
                    f"{self._files[1].path} has no annotation with question_id "
                    f"{brief(question_id)} and image_id {brief(image_id)}. Check that the two "
                    "files belong together."
                )
                yield number, BadRecordError("nothing to train on", detail)
            else:
                names = _names_by_id(image_id, folder, abstract=abstract)
                yield number, question | answer | {_IMAGE: [folder, *names]}

    def _answers(self) -> dict[str, dict[str, Any]]:
        answers: dict[str, dict[str, Any]] = {}
        for _, entry in self._rows(self._tables[1], "annotations"):
            agreed, votes = entry.pop("multiple_choice_answer", None), entry.pop("answers", None)
            if agreed is not None and not (self._options.answers and votes):
                entry["answer"] = agreed
            elif isinstance(votes, list):
                entry["answers"] = [v.get("answer") if isinstance(v, dict) else v for v in votes]
            if answers.setdefault(key := _id(entry.get("question_id")), entry) != entry:
                raise DataError(f"{self._files[1].path}: two annotations have question_id {key}.")
        return answers


def _id(value: object) -> str:
    """An id as text, since one table may have 7 where the other has "7" or pandas' 7.0."""
    return str(value).removesuffix(".0")


def _coco_folder(*hints: object) -> str:
    """The folder, such as "val2014", that the first hint with one names."""
    match = next(filter(None, (_COCO_FOLDER.search(str(hint)) for hint in hints)), None)
    return match[1] + match[2] if match else ""


def _names_by_id(image_id: object, folder: str, *, abstract: bool = False) -> list[str]:
    """The file names of COCO 2014 and 2017, or of VQA's drawn scenes, which reuse COCO's ids."""
    padded = _id(image_id).zfill(12)
    if abstract:
        return [f"abstract_v002_{folder[:-4]}2015_{padded}.png"]
    if folder:
        return [f"COCO_{folder}_{padded}.jpg", f"{padded}.jpg"]
    return [f"{_id(image_id)}.jpg", f"{padded}.jpg"]
