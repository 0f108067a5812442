# This recipe trains Qwen3-8B on 4 nodes, each with 8 GPUs of 80 GB. Two nodes sample on SGLang, one
# step ahead of the trainer. The other two train with tensor parallelism 2 and data parallelism 8.
# The trainer's steps have been simulated on a CPU, and have not run on GPUs.
#
#   SERVER=sglang SERVER_NODES=2 MODEL=Qwen/Qwen3-8B \
#     sbatch --nodes 4 --gpus-per-node 8 launch/slurm_with_servers.sbatch \
#     configs/qwen3_8b.yaml runs/qwen3_8b
#
# The weights are broadcast over NCCL. SGLang needs no option for that, but must have the trainer's
# version of NCCL, and use neither pipeline parallelism nor --dp-size. With SERVER=vllm, set
#   SERVER_OPTIONS="--weight-transfer-config '{\"backend\": \"nccl\"}'"
#
# The layout is the first that `plan --gpus 16 --gpu-memory 80` gives. This is the memory of each
# trainer GPU with the longest samples, as
# `train --dry-run --world-size 16` estimates it:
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
  path: prompts.jsonl  # Supply your own file, with the columns `prompt` and `answer`.
  max_prompt_tokens: 1024
rewards: [math]
rollout:
  source: sglang
  urls: [http://server0:8000]  # launch/slurm_with_servers.sbatch replaces this list.
  max_staleness: 1
  groups_per_step: 64
  group_size: 8
  max_new_tokens: 8192
  filters: [mask_truncated, drop_zero_advantage]
server:
  weight_sync: collective
loss:
  clip_high: 0.28  # Clipping has an effect only if train.minibatches is above 1.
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
