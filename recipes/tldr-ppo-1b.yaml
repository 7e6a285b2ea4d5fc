# Summaries, from Pythia 1b. Not run at full size. The batch is 512 completions on 8 GPUs.
#   torchrun --nproc_per_node 8 -m covey ppo --config recipes/tldr-ppo-1b.yaml
model_name_or_path: cleanrl/EleutherAI_pythia-1b-deduped__sft__tldr
reward_model_path: cleanrl/EleutherAI_pythia-1b-deduped__reward__tldr
value_model_path: cleanrl/EleutherAI_pythia-1b-deduped__reward__tldr
dataset_name: trl-lib/tldr
output_dir: runs/tldr-ppo-1b
deepspeed: zero2
per_device_train_batch_size: 16
gradient_accumulation_steps: 4
total_episodes: 1000000
learning_rate: 3e-6
response_length: 53
temperature: 0.7
stop_token: eos
non_eos_penalty: true
