"""A prefix cache for hybrid linear-attention models in SGLang."""
