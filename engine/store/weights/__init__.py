"""`--init_weight W`: reading weights from anywhere, and loading them into a network."""

from diptych.engine.store.weights.base import DownloadFailed, Weights
from diptych.engine.store.weights.loading import initialize_weight, load_backbone
from diptych.engine.store.weights.model_file import single_network
from diptych.engine.store.weights.reading import read_weights
from diptych.engine.store.weights.settings import apply_settings, seeing_whole_images

__all__ = [
    "DownloadFailed",
    "Weights",
    "apply_settings",
    "initialize_weight",
    "load_backbone",
    "read_weights",
    "seeing_whole_images",
    "single_network",
]
