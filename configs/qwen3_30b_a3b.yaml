# This recipe trains Qwen3-30B-A3B on 8 nodes, each with 8 GPUs of 80 GB. Four nodes sample on
# SGLang, one step ahead of the trainer. The other four train with pipeline parallelism 2 and data
# parallelism 16, and split the experts over the 8 GPUs of a node. They keep the optimizer's state
# in host memory. With a checkpoint's copy, each holds about 230 GB there, and needs up to twice as
# much to be sure of saving in the background. The trainer's steps have been simulated on a CPU, and
# have not run on GPUs.
#
#   SERVER=sglang SERVER_NODES=4 MODEL=Qwen/Qwen3-30B-A3B \
#     sbatch --nodes 8 --gpus-per-node 8 launch/slurm_with_servers.sbatch \
#     configs/qwen3_30b_a3b.yaml runs/qwen3_30b_a3b
#
# The weights are broadcast over NCCL. SGLang needs no option for that, but must have the trainer's
# version of NCCL, and use neither pipeline parallelism nor --dp-size. With SERVER=vllm, set
#   SERVER_OPTIONS="--weight-transfer-config '{\"backend\": \"nccl\"}'"
#
# The layout is the first that `plan --gpus 32 --gpu-memory 80` gives. This is the memory of each
# GPU of the first pipeline stage with the longest samples, as
# `train --dry-run --world-size 32` estimates it:
#   weights and gradients   15.5 GB
#   optimizer                0.0 GB
#   activations             52.1 GB
#   in all                  67.6 GB
# The estimate assumes that tokens are spread evenly over the experts. If they are not, or to fit
# longer responses, set `parallel.recompute: full`.
output_dir: runs/qwen3_30b_a3b
model:
  path: Qwen/Qwen3-30B-A3B
  kernels: torch  # The memory above is for these layers, and not for Transformer Engine's.
parallel:
  pipeline: 2
  expert: 8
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
  offload: true
train:
  micro_batch_tokens: 8192
checkpoint:
  every: 20
