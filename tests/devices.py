"""Where the `device` fixture keeps arrays, so that one suite tests every back end."""

import numpy as np


class Cpu:
    name = "cpu"

    def put(self, array):
        """A NumPy array on the device, with the same dtype and strides."""
        return array

    def get(self, array):
        """A result, as a NumPy array."""
        return np.asarray(array)


DEVICES = {"cpu": Cpu}
