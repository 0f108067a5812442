# This recipe runs DPO on 32 pairs of the quick start's task. The chosen response names the city
# that a traveller goes to, and the rejected one names the city that they leave. The held-out pairs
# have other names and cities. To measure the result on the quick start's prompts:
#   megatron-rl eval quickstart model.path=runs/dpo/hf
output_dir: runs/dpo
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  path: examples/destination_pairs.jsonl
  eval_path: examples/destination_pairs_held_out.jsonl
rollout:
  groups_per_step: 8
loss:
  policy: dpo
  dpo_beta: 0.5
optimizer:
  lr: 1.0e-5
