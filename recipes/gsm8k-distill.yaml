# A small model learns a larger one's way with grade-school maths. Not run at full size.
#   covey distill --config recipes/gsm8k-distill.yaml
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
teacher_model_name_or_path: HuggingFaceTB/SmolLM2-360M-Instruct
dataset_name: openai/gsm8k
dataset_config: main
prompt_column: question
as_chat: true
output_dir: runs/gsm8k-distill
prompts_per_step: 16
max_completion_length: 256
learning_rate: 2e-5
num_train_epochs: 1
eval_strategy: steps
eval_steps: 100
