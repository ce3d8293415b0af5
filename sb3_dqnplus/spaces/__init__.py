"""How observations are laid out, and how actions map to a network's outputs."""
