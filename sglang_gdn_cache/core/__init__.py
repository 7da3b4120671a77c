"""The decisions of the cache, as plain Python: no tensors and no SGLang."""
