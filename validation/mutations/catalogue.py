"""The list of all mutations."""

from validation import simpler_statistics
from validation.mutations import graph_estimators, graph_experiments, manifold_steering, mountain_car

MUTATIONS = [
    *graph_estimators.MUTATIONS,
    *graph_experiments.MUTATIONS,
    *manifold_steering.MUTATIONS,
    *mountain_car.MUTATIONS,
    *simpler_statistics.MUTATIONS,
]
MUTATIONS_BY_NAME = {mutation.name: mutation for mutation in MUTATIONS}
