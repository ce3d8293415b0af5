"""Policies, the Q-network, its heads and layers, feature extractors and the tuned forward pass."""
