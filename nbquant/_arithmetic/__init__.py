"""What the kernels compute, written once in terms of `Lanes` for every device."""
