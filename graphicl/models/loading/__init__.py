"""Finds checkpoints, adapters and tokenizers, and loads them."""
