"""The second paper's experiments. Each function decorated with `experiment` is a fixture and a method of `Study`."""
