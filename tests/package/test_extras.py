"""What works, and what is said, without the extras."""

import re
import sys
from importlib.metadata import PackageNotFoundError
from unittest.mock import Mock

import numpy as np
import pytest
from support import data as tiny, video

import vlmpack
from vlmpack.extras import install_hint
from vlmpack.sources.media import images
from vlmpack.sources.media.ffmpeg import process as ffmpeg


@pytest.fixture
def without_datasets(monkeypatch):
    for name in {"datasets", *(name for name in sys.modules if name.startswith("datasets."))}:
        monkeypatch.setitem(sys.modules, name, None)


def test_a_hub_name_says_what_to_install(without_datasets):
    with pytest.raises(vlmpack.DataError, match=r'needs datasets.*pip install "datasets>='):
        vlmpack.load("someone/pictures", tiny.processor())


def test_a_hint_names_all_of_an_extra_s_packages_or_else_the_clone(monkeypatch):
    assert re.search(r'install "defusedxml>=\S+" "openpyxl>=\S+"$', install_hint(extra="xlsx"))
    monkeypatch.setattr("importlib.metadata.requires", Mock(side_effect=PackageNotFoundError))
    assert install_hint(extra="xlsx").endswith('pip install ".[xlsx]"')


def test_files_load_and_stream(without_datasets, tmp_path):
    path = tiny.write_llava(tmp_path, 5)
    loader = vlmpack.Loader(vlmpack.load(path, tiny.processor()), max_tokens=512)
    assert sorted(tiny.ids_in(loader)) == list(range(5))
    assert len(tiny.ids_in(vlmpack.stream(path, tiny.processor(), max_tokens=512))) == 5


def test_an_edited_layout_function_is_never_served_from_the_cache(without_datasets, tmp_path):
    path, tokens = tiny.write_jsonl(tmp_path / "a.jsonl", [{"word": "red"}]), []
    for times in (1, 5):

        def layout(record, times=times):
            return tiny.llava_record("What?", " ".join([record["word"]] * times))

        with pytest.warns(vlmpack.VlmpackWarning, match="measured again on every load"):
            data = vlmpack.load(path, tiny.processor(), layout=layout, text_only=True)
        tokens += list(data.index.tokens)
    assert tokens[0] < tokens[1]


def test_pillow_gives_a_png_the_same_pixels(monkeypatch):
    def pixels():
        images._imagecodecs.cache_clear()
        batches = vlmpack.Loader(tiny.dataset(4), max_tokens=2048, num_workers=0)
        return np.concatenate([batch["pixel_values"].ravel() for batch in batches])

    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "imagecodecs", None)
        slow = pixels()
        assert images._imagecodecs() is None
    assert np.array_equal(slow, pixels())
    assert images._imagecodecs() is not None


def test_video_names_its_extra(tmp_path, monkeypatch, cache):
    video.write(tmp_path / "a.mp4")
    path = tiny.write_jsonl(tmp_path / "a.jsonl", [video.record(["a.mp4"])])
    processor = video.processor("qwen3-vl")
    ffmpeg.close_idle()
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(vlmpack.SettingsError, match=r'extra video, run: pip install "av>=[\d.]+"$'):
        vlmpack.load(path, processor)


def test_fit_names_the_lora_extra_before_it_loads_anything(monkeypatch, command_line):
    import vlmpack.cli.model  # noqa: F401  transformers looks for peft when imported

    monkeypatch.setitem(sys.modules, "peft", None)
    status, _, errors = command_line("fit", "absent.jsonl", "--model", "absent", "--lora-rank", 4)
    assert status == 2
    assert 'pip install "peft>=' in errors
