"""What both devices share: their interface, the cache of compiled kernels, and DLPack."""
