"""The Python interface is a good guest in its caller's process, and takes images in every form."""

import inspect
import logging
import os
import random
import signal
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

import diptych
from conftest import ROOT, Launch, assert_same_run, checkpoint, make_images, run_ranks
from diptych.configs.commands import COMMANDS
from diptych.engine.training.step import Stepper

SMALL = {"model": "ws_mini4", "input_size": 16, "bs": 8, "bn_group_size": 2, "max_steps": 3, "log_every": 1}
SMALL |= {"dataloader_workers": 0, "precision": "fp32"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_images(tmp_path_factory.mktemp("flat"), 16, classes=())


@pytest.fixture(scope="module")
def run(folder, tmp_path_factory):
    return diptych.pretrain(exp_dir=tmp_path_factory.mktemp("run"), data_path=folder, **SMALL)


def test_every_command_is_a_documented_function_with_a_public_result():
    for name, command in COMMANDS.items():
        function = getattr(diptych, name)
        assert name in diptych.__all__ and name in dir(diptych)
        assert set(inspect.signature(function).return_annotation.split(" | ")) <= set(diptych.__all__)
        assert all(f"\n    {flag}: " in function.__doc__ for flag in command.flags), name
    assert all(hasattr(diptych, name) for name in diptych.__all__) and not hasattr(diptych, "pretrian")


FIRST_CALL = """
import logging, os, random, signal, sys, warnings
import data, models, utils

def state():
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    root = logging.getLogger()
    return handlers, sys.stdout, sys.stderr, random.getstate(), root.handlers[:], root.level, sys.path[:]

before = state(), dict(os.environ), warnings.filters[:], sys.meta_path[:]
from diptych import *
assert (state(), dict(os.environ), warnings.filters, sys.meta_path) == before, "importing changed something"
assert not {"torch", "numpy", "PIL", "cv2"} & set(sys.modules) and not os.path.exists("run")

assert pretrain(exp_dir="run", data_path=sys.argv[1], **%r).finished
assert state() == before[0], "the first call, which imports the libraries, changed something"
assert all(sys.modules[name].OWNER == "user" for name in ("data", "models", "utils"))
"""


def test_importing_and_a_first_call_change_nothing_beside_a_users_own_modules(folder, run, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/diptych").symlink_to(ROOT)
    for name in ("data", "models", "utils"):
        (tmp_path / f"{name}.py").write_text("OWNER = 'user'")
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    words = [sys.executable, "-c", FIRST_CALL % SMALL, folder]
    result = subprocess.run(words, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    assert_same_run(tmp_path / "run", run.path)


def process_state():
    loggers = [logging.getLogger(name) for name in (None, "diptych", "tifffile")]
    return {
        "signal handlers": [signal.getsignal(number) for number in signal.valid_signals()],
        "streams": [sys.stdout, sys.stderr, os.fstat(1).st_ino, os.fstat(2).st_ino],
        "logging": [(log.level, log.handlers[:], log.propagate, log.disabled) for log in loggers],
        "warnings": [warnings.showwarning, warnings.filters[:]],
        "threads": [torch.get_num_threads(), cv2.getNumThreads()],
        "Python's generator": random.getstate(),
        "NumPy's generator": [np.asarray(part).tolist() for part in np.random.get_state()],
        "torch's generator": torch.get_rng_state().tolist(),
        "gradients": torch.is_grad_enabled(),
        "Pillow's limit": Image.MAX_IMAGE_PIXELS,
        "environment": dict(os.environ),
    }


def changes_around_calls(folder, place):
    """In a process of its own, with nothing at its usual value. An exit message lists what was not put back."""
    signal.signal(signal.SIGTERM, lambda *_: None)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    logging.getLogger("diptych").addHandler(logging.NullHandler())
    torch.set_num_threads(3)
    cv2.setNumThreads(3)
    torch.set_grad_enabled(False)
    Image.MAX_IMAGE_PIXELS = 123_456
    before, changes = process_state(), []

    def note(call):
        changes.extend(f"{call}: {name}" for name, value in process_state().items() if value != before[name])

    def at_step_2(event):
        def prepare(self, step, *args):
            if step == 2:
                event()
            return usual_prepare(self, step, *args)

        Stepper.prepare = prepare

    usual_prepare = Stepper.prepare
    flags = {"exp_dir": place, "data_path": folder, **SMALL}
    with pytest.raises(diptych.UserError, match="Lower --bs"):
        diptych.pretrain(**flags | {"bs": 64})
    note("a refusal")
    at_step_2(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        diptych.pretrain(**flags)
    note("an error")
    at_step_2(lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        diptych.pretrain(**flags)
    note("Ctrl-C")
    assert checkpoint(place)["step"] == 2
    diptych.pretrain(**flags)
    note("pretrain")
    diptych.embed(data_path=folder, init_weight=place)
    note("embed")
    diptych.load_encoder(place).preprocess(folder / "000.png")
    note("load_encoder")
    return "\n".join(changes) or 0


def test_a_call_puts_everything_back_also_after_an_error_and_after_ctrl_c(folder, run, tmp_path):
    result = Launch(changes_around_calls, (folder, tmp_path)).wait()
    assert result.code == 0, result.output
    assert_same_run(tmp_path, run.path)


def test_a_second_call_gives_the_same_run_also_from_another_thread(folder, run, tmp_path):
    with ThreadPoolExecutor(1) as pool:
        again = pool.submit(diptych.pretrain, exp_dir=tmp_path, data_path=[folder], **SMALL).result()
    assert_same_run(again.path, run.path)
    assert (again.path, again.step, again.finished, again.verdict) == (tmp_path, 3, True, run.verdict)


def two_runs_and_their_features(folder, place):
    runs = [diptych.pretrain(exp_dir=place / name, data_path=folder, **SMALL) for name in ("first", "second")]
    return runs[1].step, diptych.embed(data_path=folder, init_weight=runs[1].path, precision="fp32").features


def test_two_ranks_can_call_twice_and_both_get_the_result(folder, tmp_path):
    results = run_ranks(two_runs_and_their_features, 2, folder, tmp_path)
    assert_same_run(tmp_path / "first", tmp_path / "second")
    alone = diptych.embed(data_path=folder, init_weight=tmp_path / "second", precision="fp32").features
    for step, features in results:
        assert step == 3
        np.testing.assert_allclose(features, alone, atol=1e-5)


def pixels_of(folder):
    return np.stack([np.asarray(Image.open(path)) for path in sorted(folder.glob("*.png"))])


@pytest.mark.parametrize(
    "form",
    [
        lambda folder: sorted(folder.glob("*.png")),
        pixels_of,
        lambda folder: list(pixels_of(folder)),
        lambda folder: torch.from_numpy(pixels_of(folder)).permute(0, 3, 1, 2),
        lambda folder: [Image.open(path) for path in sorted(folder.glob("*.png"))],
    ],
    ids=["list of files", "array", "list of arrays", "tensor with channels first", "list of PIL images"],
)
def test_every_form_of_data_path_gives_the_features_of_the_folder(form, folder, run):
    expected = diptych.embed(data_path=folder, init_weight=run.path).features
    assert len(np.unique(expected, axis=0)) == 16
    np.testing.assert_array_equal(diptych.embed(data_path=form(folder), init_weight=run.path).features, expected)


def test_a_run_on_an_array_resumes_with_it_and_asks_for_it(folder, run, tmp_path):
    assert not diptych.pretrain(exp_dir=tmp_path, data_path=pixels_of(folder), stop_after_steps=1, **SMALL).finished
    with pytest.raises(diptych.UserError, match="Give the same array"):
        diptych.pretrain(exp_dir=tmp_path)
    assert diptych.pretrain(exp_dir=tmp_path, data_path=pixels_of(folder), dataloader_workers=1).finished
    assert_same_run(tmp_path, run.path)


@pytest.mark.parametrize(
    ("data_path", "message"),
    [
        ([], "empty list"),
        (7, "not a int"),
        (np.zeros((16, 16, 3), np.uint8), "one image"),
        (np.zeros((4, 9)), "the shape"),
        ([np.zeros((16, 16, 3), np.uint8), None], "Image 1 of data_path"),
        ([[[1, 2], [3]]], "Image 0 of data_path"),
        ([Image.new("HSV", (16, 16)), "photo.png"], "Image 1 of data_path"),
    ],
)
def test_what_is_no_set_of_images_is_refused(data_path, message, run):
    with pytest.raises(diptych.UserError, match=message):
        diptych.embed(data_path=data_path, init_weight=run.path)


def fed_by_embed(data_path, weights):
    fed = []
    with torch.nn.modules.module.register_module_forward_pre_hook(lambda _, inputs: fed.append(inputs[0].clone())):
        found = diptych.embed(data_path=data_path, init_weight=weights, precision="fp32", dataloader_workers=0)
    return fed[0][0], torch.from_numpy(found.features)


@pytest.mark.parametrize("name", ["colour.png", "grey.png", "deep.png", "turned.png", "turned.jpg", "large.jpg"])
def test_preprocess_gives_what_embed_feeds_the_model(name, run, tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (23, 30, 3), np.uint8)
    pixels = {"grey.png": noise[..., 0], "deep.png": noise[..., 0].astype(np.uint16) * 13 + 500}.get(name, noise)
    image = Image.fromarray(pixels).resize((640, 480) if name == "large.jpg" else (30, 23))
    tags = Image.Exif()
    tags[0x0112] = 6 if name.startswith("turned") else 1  # the orientation
    image.save(path := tmp_path / name, exif=tags)
    encoder = diptych.load_encoder(run.path)

    from_file, features = fed_by_embed(tmp_path, run.path)
    assert torch.equal(encoder.preprocess(path), from_file) and torch.equal(encoder.preprocess(str(path)), from_file)
    torch.testing.assert_close(encoder(from_file[None]), features, rtol=1e-4, atol=1e-4)
    for in_memory in (Image.open(path), np.asarray(ImageOps.exif_transpose(Image.open(path)))):
        assert torch.equal(encoder.preprocess(in_memory), fed_by_embed([in_memory], run.path)[0])
        # The file of a large JPEG is decoded at a fraction of its size, which changes its pixels a little.
        difference = (encoder.preprocess(in_memory) - from_file).abs() * torch.tensor(encoder.inputs.std)[:, None, None]
        assert difference.mean() <= (3 / 255 if name == "large.jpg" else 0)


def test_preprocess_names_what_it_cannot_read(folder, run, tmp_path):
    (tmp_path / "cut.png").write_bytes((folder / "000.png").read_bytes()[:200])
    for image in (tmp_path / "absent.png", tmp_path / "cut.png", Image.open(tmp_path / "cut.png"), None):
        with pytest.raises(diptych.UserError, match="cannot be used"):
            diptych.load_encoder(run.path).preprocess(image)


def test_preprocessing_in_many_threads_leaves_the_process_as_it_was(folder, run, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 123_456)
    encoder = diptych.load_encoder(run.path)
    before = process_state()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(encoder.preprocess, sorted(folder.glob("*.png")) * 20))
    assert process_state() == before
