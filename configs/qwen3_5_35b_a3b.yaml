# This recipe trains Qwen3.5-35B-A3B on 8 nodes, each with 8 GPUs of 80 GB. Four nodes sample on
# SGLang, one step ahead of the trainer. The other four train with data parallelism 32 and full
# recomputation, and split the experts over the 8 GPUs of a node. Install the `fla` and `math`
# extras. The trainer's steps have been simulated on a CPU, and have not run on GPUs.
#
#   SERVER=sglang SERVER_NODES=4 MODEL=Qwen/Qwen3.5-35B-A3B \
#     sbatch --nodes 8 --gpus-per-node 8 launch/slurm_with_servers.sbatch \
#     configs/qwen3_5_35b_a3b.yaml runs/qwen3_5_35b_a3b
#
# The weights are broadcast over NCCL. SGLang needs no option for that, but must have the trainer's
# version of NCCL, and use neither pipeline parallelism nor --dp-size. With SERVER=vllm, set
#   SERVER_OPTIONS="--weight-transfer-config '{\"backend\": \"nccl\"}'"
#
# The layout is the first that `plan --gpus 32 --gpu-memory 80` gives. This is the memory of each
# trainer GPU with the longest samples, as
# `train --dry-run --world-size 32` estimates it:
#   weights and gradients   38.8 GB
#   optimizer               13.0 GB
#   activations              4.0 GB
#   in all                  55.9 GB
# The estimate assumes that tokens are spread evenly over the experts.
output_dir: runs/qwen3_5_35b_a3b
model:
  path: Qwen/Qwen3.5-35B-A3B
parallel:
  expert: 8
  recompute: full
data:
  path: prompts.jsonl  # Supply your own file, with the columns `prompt` and `answer`.
  max_prompt_tokens: 1024
rewards: [math]
rollout:
  source: sglang
  urls: [http://server0:8000]  # launch/slurm_with_servers.sbatch replaces this list.
  max_staleness: 1
  max_new_tokens: 8192
  groups_per_step: 128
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
