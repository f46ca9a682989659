"""`--size`: the scheme of each tensor, for the least expected KL divergence within a budget."""
