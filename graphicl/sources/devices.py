"""What a source needs to run a torch model of its own in the same way as graphicl's engines. It imports torch."""

from graphicl.models.runtime.devices import prepare_forward_pass, to_numpy
from graphicl.models.runtime.precision import choose_device, describe_hardware
from graphicl.models.runtime.torch_state import override_attribute, reset_torch_state

__all__ = [
    "choose_device",
    "describe_hardware",
    "override_attribute",
    "prepare_forward_pass",
    "reset_torch_state",
    "to_numpy",
]
