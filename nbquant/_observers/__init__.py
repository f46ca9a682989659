"""Statistics over many batches, and the qparams that they lead to."""
