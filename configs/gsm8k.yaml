# Grade-school maths (GSM8K: Cobbe et al., 2021, MIT licence), graded by math-verify.
# Needs the `data` and `math` extras. Sized for one GPU, on which it has not run.
output_dir: runs/gsm8k
model:
  path: Qwen/Qwen2.5-0.5B-Instruct
data:
  path: openai/gsm8k:main
  eval_path: openai/gsm8k:main  # its test split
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
  clip_high: 0.28  # binds once train.minibatches is above 1
off_policy_correction:
  token_mask_eps_low: 0.2
  token_mask_eps_high: 0.28
