# Qwen3-30B-A3B on 4 nodes of 8 GPUs with 80 GB: TP 2 x PP 2 x DP 8, with EP 8 over the
# data-parallel ranks. Rollouts come from servers on other nodes, a step ahead.
# This recipe has not run on GPUs.
#
# Estimated memory for each GPU of the first stage, with evenly loaded experts:
#   experts        29.0 billion / 32 ranks x (2 + 4 + 12) bytes                     16 GB
#   the rest       1.5 billion / 4 ranks x (2 + 4 + 12 / DP 8) bytes                 3 GB
#   activations    2 micro-batches x 8,192 tokens x 24 layers x 137 kB / TP 2       27 GB
#   in all                                                                          46 GB
output_dir: runs/qwen3_30b_a3b
model:
  path: Qwen/Qwen3-30B-A3B
parallel:
  tensor: 2
  pipeline: 2
  expert: 8
data:
  path: prompts.jsonl  # yours: `prompt` and `answer` columns
  max_prompt_tokens: 1024
rewards: [math]
rollout:
  source: sglang
  urls: [http://server0:8000]  # launch/slurm_with_servers.sbatch sets these
  max_staleness: 1
  max_new_tokens: 4096
  groups_per_step: 128
  filters: [mask_truncated, drop_zero_advantage]
loss:
  clip_high: 0.28
off_policy_correction:
  token_mask_eps_low: 0.2
  token_mask_eps_high: 0.28
  tis_ratio_type: token
optimizer:
  lr: 1.0e-6
  warmup_steps: 10
train:
  micro_batch_tokens: 8192
checkpoint:
  every: 20
