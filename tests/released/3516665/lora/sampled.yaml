output_dir: run
model: {path: model, lora: {rank: 2, alpha: 5}}
parallel: {expert: 2}
data: {path: prompts.jsonl, eval_path: prompts.jsonl}
rewards: [reward.py:letters]
rollout: {groups_per_step: 2, group_size: 4, max_new_tokens: 6, temperature: 0.8, save: true}
optimizer: {lr: 3.0e-3, eps: 1.0e-2, betas: [0.8, 0.9], weight_decay: 0.1}
train: {steps: 2}
checkpoint: {keep: 1}
