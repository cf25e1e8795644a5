"""Scripted graph learners, which serve as reference models because their mechanisms are known.

Each learner implements the `Learner` protocol of `graphicl.models.reference.scripted_engine`. In array shapes, `token`
runs over the learner's words and one start token, and `word` runs over the words of a walk's graphs.
"""
