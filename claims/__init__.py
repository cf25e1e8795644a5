"""The papers' claims, one test each."""
