"""Every wrapper of one of SGLang's functions. Most pass through while the cache is off."""
