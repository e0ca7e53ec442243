"""auto, from the command line to its folder as weights. Its runs get a fixed number of steps, so nothing is timed."""

import os
import shlex
import signal
from functools import partial
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image
from test_report import Page
from test_weights import make_run

import diptych
from conftest import TINY, assert_same_run, checkpoint, make_images, refused, resolved, run_main, slow_except
from diptych import dist
from diptych.data.sources.opening import open_data
from diptych.engine.auto import plan, runs
from diptych.engine.auto.machine import Machine
from diptych.engine.auto.trainings import Trainings
from diptych.engine.auto.trials import Trials
from diptych.engine.commands import auto
from diptych.engine.inference.building import build_joined
from diptych.engine.store.run.search_file import read_search
from diptych.engine.store.weights import read_weights
from diptych.engine.store.weights.base import Joined
from diptych.engine.training.step import Stepper

STEPS = 6


def without_network(*downloads):
    import huggingface_hub.constants

    huggingface_hub.constants.HF_HUB_OFFLINE = True
    plan.DOWNLOADS = (*map(str, downloads), "hf:nobody/nothing")
    runs.steps_within = lambda *_: STEPS
    auto.measure_machine = lambda precision: Machine(20, 8 * 10**9, dist.get_world_size())


@pytest.fixture(scope="module")
def download(tmp_path_factory):
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("download")
    make_run(folder, "mini8", input_size=32, pixel_range=None)
    return folder


@pytest.fixture(scope="module")
def flags(images):
    return ("auto", "--data_path", images / "train", "--eval_path", images, "--budget_minutes", 9)


@pytest.fixture(scope="module")
def search(flags, download, tmp_path_factory):
    folder = tmp_path_factory.mktemp("search") / "<b>it's"
    return folder, run_main(*flags, "--exp_dir", folder, before=partial(without_network, download)).output


def test_it_says_what_it_tried_chose_and_could_not_fetch(search):
    folder, output = search
    found = read_search(folder)
    assert {candidate.kind for candidate in found.candidates} == {"pixels", "download", "trained"}
    assert "hf:nobody/nothing is not in the cache" in output and "Chose --views" in output
    assert len(found.probe["names"]) == 44 and all(name.startswith("train/") for name in found.probe["names"])
    assert found.scores["few_label_top1"] == pytest.approx(found.scores["pixels_top1"] + found.scores["pixels_gain"])
    page = Page(folder)
    assert "b" not in page.tags[page.tags.index("h1") :] and "Beside the best frozen download" in page.text
    assert all(f"{candidate.images_per_sec:,.1f}" in page.text for candidate in found.candidates[1:])


def test_the_printed_plain_command_repeats_a_part(search, tmp_path):
    folder, output = search
    (line,) = (line for line in output.splitlines() if line.startswith("  diptych") and "continue_fast" in line)
    run_main(*shlex.split(line)[1:], "--exp_dir", tmp_path)
    assert_same_run(tmp_path, folder / "continued")


def kill_in_the_second_run(download):
    without_network(download)
    train_step = Stepper.train_step

    def step(self, number, *arguments):
        if number == STEPS - 1 and self.clip:
            os.kill(os.getpid(), signal.SIGKILL)
        return train_step(self, number, *arguments)

    Stepper.train_step = step


def test_a_killed_search_resumes_from_its_folder_alone_to_the_same_encoder(search, flags, download, images, tmp_path):
    killed = run_main(*flags, "--exp_dir", tmp_path, check=False, before=partial(kill_in_the_second_run, download))
    assert killed.code == -signal.SIGKILL
    with pytest.raises(diptych.UserError, match="not finished"):
        diptych.load_encoder(tmp_path)
    with pytest.raises(diptych.UserError, match=r"--budget_minutes 5\.0 contradicts"):
        diptych.auto(exp_dir=tmp_path, budget_minutes=5)
    output = run_main("auto", "--exp_dir", tmp_path, before=partial(without_network, download)).output
    assert "Training the scratch" not in output and "Resuming at step 2" in output
    whole, resumed = (diptych.embed(data_path=images / "val", init_weight=w).features for w in (search[0], tmp_path))
    np.testing.assert_array_equal(whole, resumed)
    before = (tmp_path / "joined.pth").stat().st_mtime_ns
    assert diptych.auto(exp_dir=tmp_path).parts == list(read_search(search[0]).chosen)
    assert (tmp_path / "joined.pth").stat().st_mtime_ns == before


@pytest.fixture(scope="module")
def blind(images, download, tmp_path_factory):
    """Without labels, on two ranks. Its encoder has three parts."""
    folder = tmp_path_factory.mktemp("blind")
    flags = ("auto", "--data_path", images, "--budget_minutes", 9, "--exp_dir", folder)
    return folder, run_main(*flags, ranks=2, before=partial(without_network, download)).output


def test_without_labels_it_joins_all_and_says_that_it_could_not_check(blind):
    result = diptych.report(exp_dir=blind[0])
    assert len(result.parts) == 3 and result.scores == {} and result.outcome == "cannot tell"
    assert blind[1].count("could not check") == 1 and "labels in --data_path are not used" in blind[1]


def test_the_joined_features_are_the_parts_own_and_the_same_everywhere(blind, images, tmp_path):
    folder = blind[0]
    found = diptych.embed(data_path=images / "train", init_weight=folder, precision="fp32")
    search = read_search(folder)
    assert found.features.shape[1] == sum(part.width * search.chosen.get(part.name, 0) for part in search.candidates)
    (first, *_) = (part for part in search.candidates if part.name in search.chosen)
    alone = diptych.embed(data_path=images / "train", init_weight=first.source, features="layers").features
    restored = found.features[:, : first.width] * first.scale.numpy() + first.mean.numpy()
    assert np.linalg.norm(restored - alone) < 0.02 * np.linalg.norm(alone)  # it enlarges in floats, not in 8 bits

    encoder = diptych.load_encoder(folder)
    images_bchw = torch.stack([encoder.preprocess(images / "train" / path) for path in found.paths[:5]])
    np.testing.assert_allclose(encoder(images_bchw), found.features[:5], atol=2e-3)
    exported = diptych.export(init_weight=folder, format="onnx", out=tmp_path / "joined.onnx")
    (features,) = onnxruntime.InferenceSession(exported.path).run(None, {"images": images_bchw.numpy()})
    np.testing.assert_allclose(features, found.features[:5], atol=2e-3)
    assert diptych.linear(data_path=images, init_weight=folder).top1 > 80


def test_the_frozen_blocks_of_a_continued_network_and_its_start_are_computed_once(blind, tmp_path):
    """Also in ONNX. That the features stay the parts' own is the test above."""
    joined = read_weights(str(blind[0])).joined
    apart = [build_joined(Joined(joined.inputs, [part]), torch.float32) for part in joined.parts]
    images_bchw = torch.randn(2, 3, *joined.inputs.input_size)

    def run(networks):
        calls = []
        with torch.nn.modules.module.register_module_forward_hook(lambda module, *_: calls.append(module)):
            features_bd = torch.cat([network(images_bchw) for network in networks], 1)
        return features_bd, sum(isinstance(module, torch.nn.Conv2d) for module in calls)

    (expected, all_convolutions), (found, convolutions) = run(apart), run([build_joined(joined, torch.float32)])
    assert torch.equal(found, expected) and convolutions <= all_convolutions - 4
    exported = diptych.export(init_weight=blind[0], format="onnx", out=tmp_path / "joined.onnx")
    assert sum(node.op_type == "Conv" for node in onnx.load(exported.path).graph.node) <= convolutions


def test_training_takes_the_best_single_network_and_says_so(blind, images, tmp_path):
    flags = (*TINY[2:], "--data_path", images, "--init_weight", blind[0], "--stop_after_steps", 0)
    assert "Taking the best single network, continued" in run_main("finetune", *flags, "--exp_dir", tmp_path).output
    weights = (checkpoint(run)["module"]["encoder.layer3.0.conv1.weight"] for run in (tmp_path, blind[0] / "continued"))
    assert torch.equal(*weights)


def test_with_nothing_to_download_it_trains_from_scratch_and_says_so(tmp_path):
    data = make_images(tmp_path / "data", 10, classes=())
    flags = ("auto", "--data_path", data, "--budget_minutes", 9, "--exp_dir", tmp_path / "run")
    output = run_main(*flags, before=without_network).output
    assert "training from scratch" in output and "No download was tried" in output
    assert list(read_search(tmp_path / "run").trainings) == ["scratch"]


def with_a_hopeless_small_network(download):
    without_network(download)
    plan.DROP_MARGIN = -101


def test_a_losing_run_is_dropped_at_its_first_look(flags, download, tmp_path):
    output = run_main(*flags, "--exp_dir", tmp_path, before=partial(with_a_hopeless_small_network, download)).output
    assert "Dropped the scratch network early" in output
    assert [checkpoint(tmp_path / name)["step"] for name in ("scratch", "continued")] == [2, STEPS]


def with_two_costly_sizes(download, larger):
    without_network(download)
    plan.sizes_to_try = lambda *_: [16, larger]
    Trials.seconds_for = lambda *_: 30.0
    Trainings.train_networks = lambda self: None


@pytest.mark.parametrize(("larger", "tried"), [(32, {16, 32}), (48, {16})])
def test_a_costly_size_is_not_tried_if_it_would_only_enlarge_the_images(larger, tried, flags, download, tmp_path):
    run_main(*flags, "--exp_dir", tmp_path, before=partial(with_two_costly_sizes, download, larger))
    assert {found.size for found in read_search(tmp_path).candidates if found.kind == "download"} == tried


def with_little_memory(download, failing):
    without_network(download)
    try_network, encode = Trials.try_network, Stepper._encode

    def try_or_fail(self, source, kind, *others):
        if kind == failing:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return try_network(self, source, kind, *others)

    def encode_or_fail(self, model, step, *others):
        if failing == "continued" and self.clip and step == STEPS - 1:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return encode(self, model, step, *others)

    Trials.try_network, Stepper._encode = try_or_fail, encode_or_fail


@pytest.mark.parametrize("failing", slow_except(["download", "continued"], "continued"))
def test_running_out_of_memory_ends_one_candidate_and_not_the_search(failing, flags, download, tmp_path):
    output = run_main(*flags, "--exp_dir", tmp_path, before=partial(with_little_memory, download, failing)).output
    found = read_search(tmp_path)
    assert "Memory ran out for" in output and found.finished and found.parts
    assert not [one for one in found.candidates if failing in (one.kind, one.source)]


def test_a_candidate_is_timed_only_after_it_has_seen_each_shape_of_batch(images, download, monkeypatch):
    """cuDNN tunes its kernels at each new shape. Here that takes a minute of a stand-in clock."""
    settings, now, shapes = resolved(input_size=16), [0.0], set()
    trials = Trials(open_data([images]).train, False, settings.inputs, settings.compute)

    def forward(network, images_bhwc):
        now[0] += len(images_bhwc) / 100 + 60 * (len(images_bhwc) not in shapes)
        shapes.add(len(images_bhwc))
        return network(images_bhwc.permute(0, 3, 1, 2).float())

    network = trials._network(weights := read_weights(str(download)), 32)
    monkeypatch.setattr(trials, "_network", lambda *_: network)
    monkeypatch.setattr(trials.predictor, "device", torch.device("meta"))
    monkeypatch.setattr(trials.predictor, "forward", forward)
    monkeypatch.setattr("diptych.engine.auto.trials.time", SimpleNamespace(perf_counter=lambda: now[0]))
    assert trials.try_network("one", "download", weights, 32)[0].images_per_sec == pytest.approx(100)


def test_bad_requests_are_refused_and_nothing_is_written(images, blind, tmp_path):
    base = {"exp_dir": tmp_path / "run", "data_path": images, "budget_minutes": 1}
    for changes, message in [
        ({"budget_minutes": None}, "needs --budget_minutes"),
        ({"base_lr": 0.1}, "auto does not use --base_lr"),
        ({"init_weight": "nowhere"}, "does not exist"),
        ({"eval_path": images / "val/a"}, "has no labels"),
        ({"eval_path": make_images(tmp_path / "few", 1)}, "two or more readable images in each"),
    ]:
        with pytest.raises(diptych.UserError, match=message):
            diptych.auto(**base | changes)
        assert not (tmp_path / "run").exists()
    assert "holds a search" in refused("--exp_dir", blind[0])


def with_a_slow_machine(download):
    without_network(download)
    progress = runs.progress
    runs.progress = lambda folder: (progress(folder)[0], 0.0)


def test_a_run_whose_time_is_up_is_cut_and_its_command_says_where(flags, download, tmp_path):
    output = run_main(*flags, "--exp_dir", tmp_path, before=partial(with_a_slow_machine, download)).output
    assert "time was up at step 2" in output and checkpoint(tmp_path / "continued")["step"] == 2
    assert f"--max_steps {STEPS} --stop_after_steps 2" in Page(tmp_path).text


@pytest.mark.parametrize("colour_is_the_label", [False, True])
def test_views_keep_the_colours_if_they_tell_the_classes_apart(colour_is_the_label, tmp_path):
    rng = np.random.default_rng(0)
    sky_hwc = np.linspace(40, -40, 16)[:, None, None]
    for number in range(120):
        label = number % 2
        redness = 30 * (2 * (label if colour_is_the_label else number // 2 % 2) - 1)
        pixels_hwc = 128 + sky_hwc + np.array([redness, 0, -redness]) + rng.normal(0, 5, (16, 16, 3))
        (tmp_path / f"data/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels_hwc.astype(np.uint8)).save(tmp_path / f"data/{label}/{number}.png")
    flags = ("auto", "--data_path", tmp_path / "data", "--eval_path", tmp_path / "data", "--budget_minutes", 9)
    run_main(*flags, "--exp_dir", tmp_path / "run", before=without_network)
    settings = checkpoint(tmp_path / "run/scratch")["args"]
    assert settings["views"] == "photos" and (settings["hue"] == settings["grey_p"] == 0) == colour_is_the_label
