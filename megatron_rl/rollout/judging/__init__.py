"""The built-in reward `judge`, which has a model on an OpenAI-compatible server grade episodes."""
