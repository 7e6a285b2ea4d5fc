# Summaries, with GRPO as first published. Not run at full size.
#   covey grpo --config recipes/tldr-grpo.yaml
model_name_or_path: Qwen/Qwen2-0.5B-Instruct
reward_model_path: weqweasdas/RM-Gemma-2B
dataset_name: trl-lib/tldr
output_dir: runs/tldr-grpo
use_peft: true
learning_rate: 1e-5
gradient_accumulation_steps: 16
max_completion_length: 128
loss_type: grpo
beta: 0.04
use_bias_correction_kl: false
temperature: 0.9
