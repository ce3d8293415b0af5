"""Speed, memory and scores, measured beside the peers."""
