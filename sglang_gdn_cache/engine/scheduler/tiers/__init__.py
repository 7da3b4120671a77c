"""The host tier and storage, under SGLang's own controller."""
