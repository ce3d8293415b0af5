"""The gradient step and the target network. Everything here works on tensors only."""
