# Qwen3-8B on 4 nodes of 8 GPUs with 80 GB. Two nodes sample on SGLang, a step ahead, and two train
# as TP 2 x DP 8. TP 4 would send three times the bytes for the same work, and TP 1 does not fit.
# The trainer's steps have been rehearsed, and have not run on GPUs.
#
#   SERVER=sglang SERVER_NODES=2 MODEL=Qwen/Qwen3-8B sbatch --nodes 4 --gpus-per-node 8 \
#     launch/slurm_with_servers.sbatch configs/qwen3_8b.yaml runs/qwen3_8b
#
# Each trainer GPU with the longest sample, by `train --dry-run --world-size 16`:
#   weights and gradients   24.6 GB
#   optimizer                6.1 GB
#   activations             23.9 GB
#   in all                  54.6 GB
output_dir: runs/qwen3_8b
model:
  path: Qwen/Qwen3-8B
parallel:
  tensor: 2
data:
  path: prompts.jsonl  # yours: `prompt` and `answer` columns
  max_prompt_tokens: 1024
rewards: [math]
rollout:
  source: sglang
  urls: [http://server0:8000]  # launch/slurm_with_servers.sbatch sets these
  max_staleness: 1
  groups_per_step: 64
  group_size: 8
  max_new_tokens: 8192
  filters: [mask_truncated, drop_zero_advantage]
loss:
  clip_high: 0.28  # binds once train.minibatches is above 1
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
