"""What `any_model` cannot take from a type's defaults, which are missing or disagree there.

`config` is set after shrinking, with a token's text standing for its id. `like` is the type whose
processor its checkpoints come with. `processor` and `images` are attributes of that processor and
its image processor. `tokens` are the tokenizer's named ones, and `marker` is what the chat template
writes for an image.
"""

from transformers.image_utils import SizeDict

_SIGLIP_64 = {"vision_config.image_size": 64, "vision_config.patch_size": 8}
_GLM = {"like": "glm46v", "config": {"text_config.rope_parameters.mrope_section": [16, 24, 24]}}
_MUSE = {"config": {"out_hidden_size": 512}}
_MOLMO = {
    "image_patch_id": "<im_patch>",
    "image_start_token_id": "<im_start>",
    "image_end_token_id": "<im_end>",
    "low_res_image_start_token_id": "<low_res_im_start>",
    "adapter_config.vision_feature_layer": [1, 0],
    "adapter_config.head_dim": 64,
    "vision_config.head_dim": 64,
}
_OMNI = {"vision_start_token_id": "<vision_bos_token>"}
_OMNI_MARKER = "<vision_bos_token><image_token><vision_eos_token>"

SETTINGS = {
    "aria": {
        "config": {"vision_config.image_size": 490, "vision_config.patch_size": 14},
        "images": {"max_image_size": 490},
    },
    "aya_vision": {
        "config": _SIGLIP_64,
        "processor": {"img_size": 64, "patch_size": 16},
    },
    "cohere_compass": {
        "config": {
            "text_config.rope_parameters": {
                "full_attention": {
                    "rope_type": "default",
                    "rope_theta": 1e4,
                    "mrope_section": [24, 20, 20],
                }
            }
        },
        "tokens": {"image_token": "<|IMAGE_PAD|>", "video_token": "<|VIDEO_PAD|>"},
    },
    "cosmos3_omni": {"like": "qwen3_vl"},
    "deepseek_ocr2": {
        "config": {
            "text_config.mlp_layer_types": ["dense", "sparse"],
            "text_config.num_experts_per_tok": 2,
            "vision_config.sam_config.downsample_channels": [128, 128],
            "vision_config.encoder_config.vocab_size": 8,
        }
    },
    "deepseek_vl": {"config": _SIGLIP_64, "processor": {"num_image_tokens": 64}},
    "deepseek_vl_hybrid": {"config": {"vision_config.image_size": 384}},
    "fast_vlm": {
        "like": "llava",
        "config": {"vision_config.architecture": "fastvit_t8", "vision_config.hidden_size": 768},
        "processor": {"patch_size": 32},
    },
    "glm4v_moe": {"like": "glm4v"},
    "glm_ocr": _GLM,
    "glmga": _GLM,
    "granite4_vision": {
        "config": {
            "downsample_rate": "4/8",
            "deepstack_layer_map": [[-1, 0]],
            "spatial_target_layers": [1, 1, 1, 1],
            "vision_config.image_size": 336,
            "vision_config.patch_size": 21,
        },
        "processor": {"downsample_rate": "4/8"},
    },
    "hunyuan_vl": {
        "config": {
            "text_config.head_dim": 128,
            "text_config.rope_parameters.mrope_section": [16, 16, 16, 16],
        },
        "marker": "<image_start_token><image_token><image_end_token>",
    },
    "llava_onevision1_5": {"images": {"temporal_patch_size": 1}},
    "molmo2": {"config": _MOLMO},
    "molmo3": {
        "config": _MOLMO | {"image_low_res_id": "<image_low_res_token>"},
        "tokens": {
            "image_patch_token": "<im_patch>",
            "image_start_token": "<im_start>",
            "image_end_token": "<im_end>",
            "low_res_image_start_token": "<low_res_im_start>",
        },
    },
    "muse_glimmer": _MUSE,
    "muse_spark": _MUSE,
    "perception_lm": {
        "config": {
            "vision_config.architecture": "vit_pe_core_large_patch14_336",
            "vision_config.model_args": {
                "embed_dim": 128,
                "depth": 1,
                "num_heads": 2,
                "img_size": [112, 112],
                "global_pool": "",
                "ref_feat_shape": [8, 8],
            },
            "projector_pooling_ratio": 2,
        },
        "processor": {"patch_size": 14},
        "images": {"tile_size": 112, "max_num_tiles": 4},
    },
    "step3p7": {"config": {"text_config.sliding_window": 512}, "images": {"patch_size": 504}},
    "qianfan_ocr": {"images": {"size": SizeDict(height=448, width=448)}, "marker": "<image>"},
    "qwen2_5_omni_thinker": {"like": "qwen2_5_omni", "config": _OMNI, "marker": _OMNI_MARKER},
    "qwen3_omni_moe_thinker": {"like": "qwen3_omni_moe", "config": _OMNI, "marker": _OMNI_MARKER},
}
