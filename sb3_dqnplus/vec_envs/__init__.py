"""What we need from SB3's vector envs beyond their steps. Nothing here leaves a mark on an env."""
