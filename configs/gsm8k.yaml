# This recipe trains on the grade-school maths problems of GSM8K (Cobbe et al., 2021, MIT licence),
# graded by the built-in `math` reward. It needs the `data` and `math` extras. It is sized for one
# GPU, but has not run on one.
output_dir: runs/gsm8k
model:
  path: Qwen/Qwen2.5-0.5B-Instruct
data:
  path: openai/gsm8k:main
  eval_path: openai/gsm8k:main  # Evaluation takes the test split.
  prompt_key: question
  system_prompt: Reason step by step, and put the final answer in \boxed{}.
rewards: [math]
rollout:
  groups_per_step: 32
  max_new_tokens: 512
  filters: [mask_truncated, drop_zero_advantage]
  refill_rounds: 1
eval:
  every: 50
loss:
  clip_high: 0.28  # Clipping has an effect only if train.minibatches is above 1.
off_policy_correction:
  token_mask_eps_low: 0.2
  token_mask_eps_high: 0.28
