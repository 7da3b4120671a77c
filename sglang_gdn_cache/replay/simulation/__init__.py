"""A server with SGLang's own admission, pools and tree, but no model and a simulated clock."""
