# PPO (Schulman et al., 2017) trains a value model, the critic, beside the policy. Here only the
# critic is trained in the first two steps.
# The recipe is set up for the quick start's task. For your own task, override model.path, data and
# rewards.
output_dir: runs/ppo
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
advantage:
  estimator: gae
  lambd: 0.95
critic:
  optimizer:
    lr: 1.0e-4
  warmup_steps: 2
optimizer:
  lr: 1.0e-5
train:
  steps: 12
