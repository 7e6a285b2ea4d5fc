# Steers distilgpt2 toward positive reviews. Run at full size: see docs/results.md. Its text can be offensive.
#   covey ppo --config recipes/sentiment-ppo.yaml --dataset_name openings.jsonl
# Each prompt is the first few words of a film review.
model_name_or_path: distilbert/distilgpt2
reward_funcs:
  - classifier('distilbert/distilbert-base-uncased-finetuned-sst-2-english', 'POSITIVE')
output_dir: runs/sentiment-ppo
per_device_train_batch_size: 32
max_completion_length: 16
learning_rate: 5e-5
lr_scheduler_type: constant
max_steps: 20
logging_steps: 1
num_generations_eval: 1
temperature: 1.0
kl_coef: 0.02
num_ppo_epochs: 1
num_mini_batches: 2
