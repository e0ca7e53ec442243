"""`load_encoder` and `load_model`, which only Python has. Neither is collective, so one rank may call it alone."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from diptych.configs.errors import UserError
from diptych.configs.sections import ComputeSettings, DataSettings
from diptych.configs.settings import UserFlags
from diptych.data.decoding.libraries import configured_for_decoding
from diptych.data.images import open_images
from diptych.engine.inference.building import PIXELS, build_frozen, in_full_precision, prepare_for_inference
from diptych.engine.inference.encoder import Encoder
from diptych.engine.inference.model import Model
from diptych.engine.inference.packed_weights import pack_weights
from diptych.engine.inference.predictor import Predictor
from diptych.engine.store.weights import Weights, read_weights
from diptych.engine.tasks import task_of
from diptych.utils import hardware
from diptych.utils.console import attached_console
from diptych.utils.modes import keeping_random_state


def load_encoder(asked: UserFlags) -> Encoder:
    """With `data_path`, this is collective."""
    with _leaving_the_process_alone():
        source = open_images(asked.section(DataSettings)).all if "data_path" in asked else None
        return Encoder(*build_frozen(asked, _read(asked), source, torch.float32, each_image_alone=True)).eval()


def load_model(asked: UserFlags, device_name: Any) -> Model:
    device = _usable_device(device_name)
    compute = in_full_precision(asked.section(ComputeSettings))
    with _leaving_the_process_alone():
        weights = _read(asked)
        task = task_of(weights)
        flags = task.encoder_flags(asked, weights)
        network, inputs = build_frozen(flags, weights, None, hardware.weight_dtype(compute.precision))
        model = Model(
            prepare_for_inference(network, device), Predictor(inputs, compute, device=device, network=network)
        )
        model = task.with_head(model, weights)
    assert model.head is not None
    pack_weights(model.head)
    return model


def _read(asked: UserFlags) -> Weights:
    return PIXELS if asked["init_weight"] == "pixels" else read_weights(asked["init_weight"])


def _usable_device(name: Any) -> torch.device:
    try:
        return torch.empty(0, device=name or "cpu").device
    except (AssertionError, RuntimeError, TypeError) as error:
        raise UserError(f"The device {name!r} cannot be used: {str(error).splitlines()[0]}. Try 'cpu'.") from None


@contextlib.contextmanager
def _leaving_the_process_alone() -> Iterator[None]:
    with attached_console(), keeping_random_state(torch.device("cpu")), configured_for_decoding():
        yield
