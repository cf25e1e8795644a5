"""Type aliases for arrays. An array's shape is documented where the array is defined."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.integer[Any]]
Bools = NDArray[np.bool_]
Arrays = dict[str, NDArray[Any]]
DeviceArray = Any  # A numpy array or torch tensor on the subject's device. Use only the array API standard on it.


class ArrayTransfer(NamedTuple):
    """Functions that move an array between the host and the subject's device.

    Attributes:
        to_device: Moves an array to the device, and casts floats to the subject's compute dtype.
        to_host: Converts a device array to a numpy array.
    """

    to_device: Callable[[Any], DeviceArray] = np.asarray
    to_host: Callable[[DeviceArray], NDArray[Any]] = np.asarray


HOST_TRANSFER = ArrayTransfer()
