"""The subjects that the graph-learning paper adds to --model."""
