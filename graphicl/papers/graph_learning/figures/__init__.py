"""Summary tables of the graph-learning experiments, and the figures that are drawn from them."""
