"""The names of fields that only describe a record, and that no trainer would train on."""

import re
from functools import lru_cache

from vlmpack.sources.records.fields import tidy

# A name that ends in one of these words, as "question_id" and "original_width" do.
_LAST_WORDS = """
    id ids uid uuid guid idx index hash phash md5 sha1 sha256 checksum
    source sources dataset split subset version license licence licenses copyright
    width height widths heights size sizes resolution length
    type types category categories subcategory language lang date timestamp similarity
"""
_WHOLE_NAMES = """
    key name qid pid imgid cocoid sentid sentids turn unnamed:_0 __key__ __url__ __local_path__
    __index_level_0__ origin author creator annotator photographer attribution credit credits
    dataset_name source_name source_file model model_name created created_at updated_at
    date_captured year task tag tags domain subject subfield topic level grade difficulty
    url urls uri link coco_url flickr_url source_url original_url page_url license_url path
    flickr_original_url flickr_300k_url set_name data_path question_tokens human_or_machine
    image_name img_name width_list height_list num_tokens num_images format image_format mimetype
    status error_message exif nsfw punsafe pwatermark aesthetic aesthetic_score clip_score
    similarity_score clip_b32_similarity_score clip_l14_similarity_score face_bboxes
    relevance_min formatting_min visual_dependency_min image_correspondence_min
    answer_confidence answer_start raw_answer sentences_tokens
    detail cache_control cache_point thought_signature parallel_tool_calls max_tokens temperature
    top_p generation_config inference_config safety_settings finish_reason stop_reason usage
    meta metadata meta_data meta_info general_metadata ds_name signature
    dump token_count language_score language_script ucsf_document_page_no
    image_wh duration origin_fps ability
    sampling_rate sample_rate num_samples num_channels speaker accent locale up_votes down_votes
"""
_ENDINGS, _NAMES = frozenset(_LAST_WORDS.split()), frozenset(_WHOLE_NAMES.split())
_ABOUT_LOSS = re.compile("mask|loss|ignore|weight")
_CAMEL_CASE = re.compile(r"(?<=[a-z])(?=[A-Z])")


def words_of(key: object) -> str:
    """A name in lower case, with `_` between its words."""
    return tidy(_CAMEL_CASE.sub("_", str(key)))


@lru_cache(maxsize=4096)
def is_metadata(key: object) -> bool:
    name = words_of(key)
    if _ABOUT_LOSS.search(name):
        return False
    return not name or name in _NAMES or name.rpartition("_")[2] in _ENDINGS
