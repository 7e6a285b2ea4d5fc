# A 7B chat model against a reward model. Not run at full size. The batch is 256 completions on 8 GPUs.
#   torchrun --nproc_per_node 8 -m covey rloo --config recipes/chat-rloo.yaml
model_name_or_path: HuggingFaceH4/mistral-7b-sft-beta
reward_model_path: weqweasdas/RM-Mistral-7B
dataset_name: trl-lib/ultrafeedback-prompt
output_dir: runs/chat-rloo
deepspeed: zero3
per_device_train_batch_size: 2
gradient_accumulation_steps: 16
total_episodes: 200000
learning_rate: 5e-7
max_prompt_length: 1024
response_length: 512
temperature: 0.7
kl_coef: 0.1
non_eos_penalty: true
rloo_k: 2
