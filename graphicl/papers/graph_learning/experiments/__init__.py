"""The graph-learning experiments. Each `@experiment` function is a pytest fixture and a method of `Study`."""
