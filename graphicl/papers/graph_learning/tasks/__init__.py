"""The inputs of the graph-learning experiments: labelled graphs, and random walks on them."""
