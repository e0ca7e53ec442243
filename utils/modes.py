"""State that is changed for a while and then put back."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import torch
from torch import nn

from diptych.utils.hardware import GPUS


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode, after which each layer is in the mode that it had."""
    modes = {layer: layer.training for layer in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for layer, training in modes.items():
            layer.training = training


@contextlib.contextmanager
def keeping_random_state(device: torch.device) -> Iterator[None]:
    """Python's, NumPy's and torch's global generators go on afterwards as if nothing had been drawn."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    is_gpu = device.type in GPUS
    try:
        with torch.random.fork_rng([device], device_type=device.type) if is_gpu else torch.random.fork_rng([]):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
