model_name_or_path: Qwen/Qwen2.5-VL-3B-Instruct
output_dir: run
stage: sft
do_train: true
finetuning_type: lora
lora_target: all

dataset_dir: data
dataset: mllm_demo,identity
val_size: 0.1
cutoff_len: 4096  # the length of a packed row
per_device_train_batch_size: 1  # rows
per_device_eval_batch_size: 1

learning_rate: 1.0e-4
num_train_epochs: 2
eval_strategy: epoch
report_to: none
