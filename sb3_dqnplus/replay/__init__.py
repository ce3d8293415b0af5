"""The replay buffer and its parts: observation stores, samplers and n-step returns."""
