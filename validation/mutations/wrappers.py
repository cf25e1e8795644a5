"""Builders for `Mutation.mutate`. Each returns a function from an original function to its replacement."""

from functools import wraps

from validation.mutations.mutation import replace_target, resolve_target


def intercept_call(interceptor):
    """Replace each call with `interceptor(original, *args, **kwargs)`.

    The replacement keeps the original's signature, from which a study injects an experiment's arguments by keyword.
    """

    def mutate(original):
        @wraps(original)
        def replacement(*args, **kwargs):
            return interceptor(original, *args, **kwargs)

        return replacement

    return mutate


def replace_body(function):
    """Replace each call with a call of `function` on the same arguments."""
    return intercept_call(lambda _, *args, **kwargs: function(*args, **kwargs))


def transform_result(transform):
    """Return `transform(result)` from each call."""
    return intercept_call(lambda original, *args, **kwargs: transform(original(*args, **kwargs)))


def patch_collaborator(target, mutate_collaborator):
    """Apply `mutate_collaborator` to `target` for the duration of each call, so that other callers are unaffected."""

    def call_with_patch(original, *args, **kwargs):
        with replace_target(target, mutate_collaborator):
            return original(*args, **kwargs)

    def mutate(original):
        mutate_collaborator(resolve_target(target))  # Report a stale `target` at installation, not at the first call.
        return intercept_call(call_with_patch)(original)

    return mutate


def skip_estimate_method(method_name):
    """Make the method `method_name` of Estimate return the estimate unchanged for the duration of each call."""
    return patch_collaborator(
        f"graphicl.estimators.estimate:Estimate.{method_name}", replace_body(lambda estimate, *_: estimate)
    )


def combine_mutations(*mutators):
    """Apply all `mutators` to one function. The last is the outermost wrapper."""

    def mutate(function):
        for mutator in mutators:
            function = mutator(function)
        return function

    return mutate
