"""The cache as SGLang runs it."""
