"""Whole models: modules that take the place of torch's layers, and functions that swap them."""
