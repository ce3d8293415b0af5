"""Policies, the dueling Q-network, feature extractors and the tuned forward pass."""
