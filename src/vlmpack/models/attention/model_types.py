"""What is known of transformers' model types that their configurations don't say."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# A type is listed only while a test shows, on each tested version of transformers, that its packed
# samples get the logits that they get alone. `tests/models/test_isolation.py` holds both to that.
PROVED_WITH_IMAGES = _names(
    "gemma3 gemma3n gemma4 gemma4_unified glm46v glm4v idefics3 internvl lfm2_vl llava llava_next "
    "llava_onevision mistral3 paddleocr_vl paligemma qwen2_5_vl qwen2_vl qwen3_5 qwen3_5_moe "
    "qwen3_vl qwen4 smolvlm"
)
PROVED_WITH_AUDIO = _names(
    "qwen2_5_omni_text qwen2_5_omni_thinker qwen2_audio qwen3_omni_moe_text qwen3_omni_moe_thinker "
    "voxtral"
)
PROVED_TEXT = _names(
    "cohere cohere2 gemma gemma2 gemma3_text glm4 gpt2 gpt_neox gpt_oss granite llama ministral "
    "mistral mixtral olmo2 olmo3 phi phi3 qwen2 qwen2_moe qwen3 qwen3_moe smollm3 starcoder2"
)
# These language models have layers that no mask controls, which `recurrent.py` runs by sample.
RUN_BY_SAMPLE = _names(
    "lfm2 lfm2_moe lfm3 qwen3_5_moe_text qwen3_5_text qwen3_next qwen4_moe_text qwen4_text"
)
# The last layers of these may reuse earlier keys and values, and `key_sharing.py` then cuts them.
SHARE_KEYS = _names("gemma3n_text gemma4_text gemma4_unified_text")

# These take M-RoPE positions even where `rope_parameters` names no sections.
GRID_POSITIONS = _names(
    "cohere_compass cosmos3_edge cosmos3_omni ernie4_5_vl_moe glm46v glm4v glm4v_moe glm_ocr "
    "hunyuan_vl paddleocr_vl qwen2_5_omni qwen2_5_omni_thinker qwen2_5_vl qwen2_vl qwen3_omni_moe "
    "qwen3_omni_moe_thinker qwen3_vl qwen3_vl_moe qwen3_5 qwen3_5_moe qwen4 qwen4_moe"
)

UNDECLARED_ENCODER_DECODERS = _names("diffusion_gemma")

REFUSED = {
    "it hashes runs of bytes across the boundaries of samples": _names("blt"),
    "its attention mask is not made from position_ids, so samples would see each other": _names(
        "big_bird blip_text_model bloom cpmant evolla kosmos_2_5_text_model kosmos_2_text_model "
        "megatron-bert minimax_m3_vl_text mpt openai-gpt pi0 pi05 reformer rembert roformer rwkv "
        "trocr xlm xlnet xlstm"
    ),
    "its positions don't start at 0": _names(
        "camembert data2vec-text roberta roberta-prelayernorm xlm-roberta xlm-roberta-xl xmod"
    ),
}
