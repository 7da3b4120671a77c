"""Where checkpoints go in a prompt and its reply, and who waits for them."""
