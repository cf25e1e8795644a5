"""Runs a torch model: hooks, attention, kernels, devices and precision."""
