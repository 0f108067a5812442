"""Users' own agents, which reach the policy through an OpenAI client."""
