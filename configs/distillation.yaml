# This recipe runs on-policy distillation, with no reward. The teacher is the model that the quick
# start trains, so run that first. To evaluate the student afterwards:
#   megatron-rl eval quickstart model.path=runs/distillation/hf
output_dir: runs/distillation
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  path: builtin:destinations
distillation:
  teacher: runs/quickstart/hf
rollout:
  groups_per_step: 16
  group_size: 1
  max_new_tokens: 8
optimizer:
  lr: 1.0e-5
train:
  steps: 12
