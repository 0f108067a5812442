"""Generate rollouts: play episodes with the policy, and score them with reward functions."""
