"""The engines that read and edit a transformers model, and their validation."""
