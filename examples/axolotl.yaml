# axolotl train examples/axolotl.yaml
base_model: Qwen/Qwen2.5-VL-3B-Instruct
processor_type: AutoProcessor
output_dir: run

plugins:
  - vlmpack.integrations.axolotl.PackingPlugin
vlmpack:
  max_images: 32
  audit: run/logs

datasets:
  - path: train.jsonl
    type: chat_template
val_set_size: 0.1
sequence_len: 4096  # the length of a packed row
micro_batch_size: 1  # rows

adapter: lora
lora_r: 8
lora_alpha: 16
lora_target_modules: [q_proj, v_proj]
lora_qkv_kernel: false  # Axolotl 0.21 turns these two on, and has none for this model
lora_o_kernel: false
learning_rate: 2.0e-4
num_epochs: 2
eval_strategy: epoch
