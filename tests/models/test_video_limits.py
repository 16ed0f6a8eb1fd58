"""Limits on pixels that are assigned to a Qwen video processor."""

import copy

import pytest
from support import video

import vlmpack
from vlmpack.compat import transformers_is_before


@pytest.mark.skipif(transformers_is_before(5, 17), reason="it ignores a lone limit")
@pytest.mark.parametrize("name", ["qwen2-vl", "qwen3-vl"])
@pytest.mark.parametrize("limit", [{"max_pixels": 1000}, {"max_pixels": 200}, {"min_pixels": 4000}])
def test_they_count_where_the_processor_reads_them(name, limit, tmp_path):
    processor = copy.deepcopy(video.processor(name))
    vars(processor.video_processor).update(limit)
    plain = video.record([video.write(tmp_path / "a.mp4", 4, 2, size=(32, 16))])
    data = vlmpack.load([plain, plain | {"video_max_pixels": 300}], processor, on_error="raise")
    frames, metadata = video.read(plain["videos"][0])
    expected = processor.video_processor([frames], video_metadata=[metadata], return_tensors="pt")
    assert data.sample(0)["video_grid_thw"].equal(expected["video_grid_thw"])
    result = vlmpack.verify(video.model(name), vlmpack.Loader(data, 4096, num_workers=0))
    assert result and not result.notes, result
