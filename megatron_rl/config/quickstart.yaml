# This recipe teaches SmolLM2-135M to name a traveller's destination. It takes a few minutes on a
# laptop's CPU.
output_dir: runs/quickstart
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  path: builtin:destinations
  eval_path: builtin:destinations
rewards: [exact_match]
rollout:
  groups_per_step: 4
  group_size: 8
  max_new_tokens: 8
  filters: [mask_truncated]
off_policy_correction:
  token_mask_eps_low: 0.2
  token_mask_eps_high: 0.28
optimizer:
  lr: 1.0e-5
train:
  steps: 16
checkpoint:
  every: 0
