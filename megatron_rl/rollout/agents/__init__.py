"""Train users' agents, which call the policy through an OpenAI-compatible endpoint."""
