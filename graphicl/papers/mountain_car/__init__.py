"""Wurgaft et al., Appendix B.1: manifold steering in a world model of MountainCar-v0."""
