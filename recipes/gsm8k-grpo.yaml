# Grade-school maths. Not run at full size. It needs the `math` extra.
#   covey grpo --config recipes/gsm8k-grpo.yaml
model_name_or_path: Qwen/Qwen2.5-1.5B-Instruct
dataset_name: openai/gsm8k
dataset_config: main
prompt_column: question
system_prompt: Work through the problem, then give the final number in \boxed{}.
reward_funcs: [math_answer]
output_dir: runs/gsm8k-grpo
prompts_per_step: 16
num_generations: 8
max_completion_length: 512
learning_rate: 1e-6
num_train_epochs: 1
eval_strategy: steps
eval_steps: 100
num_generations_eval: 1
