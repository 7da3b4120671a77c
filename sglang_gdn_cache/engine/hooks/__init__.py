"""Every wrapper of one of SGLang's functions. Each passes through while the cache is off."""
