"""Edits of the final-position states of cached prompts. States and outputs are computed on the model's device."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from array_api_compat import array_namespace

from graphicl.common.arrays import ArrayTransfer, DeviceArray
from graphicl.edits import Replace, Sweep
from graphicl.measuring import CachedPrompts
from graphicl.papers.manifold_steering.estimators.concepts import Concepts
from graphicl.papers.manifold_steering.prompts import Bins


@dataclass(frozen=True)
class StateEditor:
    """Builds replacements for the final-position state of cached prompts, and computes the resulting outputs.

    A row is one edit of one prompt.

    Attributes:
        prompt_cache: The prompts, after their unedited forward pass.
        transfer: Moves arrays to and from the model's device.
        block: The index of the block whose output is replaced.
        bins: The bins of the output distribution.
        concepts: Provides the principal subspace.
    """

    prompt_cache: CachedPrompts
    transfer: ArrayTransfer
    block: int
    bins: Bins
    concepts: Concepts

    @cached_property
    def _device_axes(self) -> DeviceArray:
        """The principal axes on the device, [component, width]."""
        return self.transfer.to_device(self.concepts.axes)

    @cached_property
    def _device_bins(self) -> Bins:
        """`bins`, with their membership matrix on the device."""
        return replace(self.bins, membership=self.transfer.to_device(self.bins.membership))

    @cached_property
    def _original_states(self) -> DeviceArray:
        """The unedited states, [prompt, 1, width]."""
        return self.prompt_cache.get_states(self.block)

    @cached_property
    def original_components(self) -> DeviceArray:
        """The principal components of the unedited states, [prompt, 1, component]."""
        return (self._original_states - self.transfer.to_device(self.concepts.mean)) @ self._device_axes.T

    def replace_components(self, points: DeviceArray) -> DeviceArray:
        """Return each prompt's state with its leading principal components replaced by each of `points`.

        Args:
            points: [row, component] values for all prompts, or [prompt, row, component].

        Returns:
            [prompt, row, width] states.
        """
        component_count = points.shape[-1]
        offsets = self.transfer.to_device(points) - self.original_components[..., :component_count]
        return self._original_states + offsets @ self._device_axes[:component_count]

    def broadcast_states(self, states: DeviceArray) -> DeviceArray:
        """Return `states`, [row, width], repeated for every prompt as [prompt, row, width]."""
        xp = array_namespace(self._original_states)
        return xp.broadcast_to(self.transfer.to_device(states), (len(self._original_states), *states.shape))

    def compute_outputs(self, states: DeviceArray) -> DeviceArray:
        """Return the [prompt, row, bin] output distributions after patching in `states`, [prompt, row, width]."""
        log_probabilities = self.prompt_cache.edited([Sweep(Replace(self.block, states))], self.bins.tokens)[:, :, 0]
        return self._device_bins.compute_distributions(log_probabilities)

    def compute_roots_with_gradient(
        self, paths: DeviceArray
    ) -> tuple[DeviceArray, Callable[[DeviceArray], DeviceArray]]:
        """Run the pullback's `ForwardFunction` on `paths`, [prompt, waypoint, component].

        Returns:
            The square roots of the output distributions, [prompt, waypoint, bin], and a function that backpropagates a
            gradient from them to `paths`.
        """
        sweep = Sweep(Replace(self.block, self.replace_components(paths)))
        outputs, backpropagate_to_states = self.prompt_cache.differentiate(sweep, self.bins.tokens)
        log_probabilities = outputs[:, :, 0]
        xp = array_namespace(log_probabilities)
        roots = xp.sqrt(self._device_bins.compute_distributions(log_probabilities))

        def backpropagate_to_paths(root_gradient: DeviceArray) -> DeviceArray:
            bin_gradient = root_gradient / (2 * xp.clip(roots, min=1e-3))
            log_probability_gradient = bin_gradient @ self._device_bins.membership.T * xp.exp(log_probabilities)
            return backpropagate_to_states(log_probability_gradient) @ self._device_axes[: paths.shape[-1]].T

        return roots, backpropagate_to_paths
