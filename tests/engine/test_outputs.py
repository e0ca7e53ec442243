"""The overwrite rule, proved for every file that every command in the table writes."""

import shutil

import numpy as np
import pytest
import torch
from box_files import make_boxed
from PIL import Image
from test_weights import make_run

import diptych
from conftest import make_images, make_masked
from diptych.configs.commands import COMMANDS
from diptych.engine.auto import plan, runs

TRAINING = {"model": "ws_mini4", "bs": 4, "max_steps": 1}
# For each command, calls that between them write all that it can. OUT is the folder in which they may write.
CALLS = {
    "auto": [{"data_path": "DATA", "exp_dir": "OUT/search", "budget_minutes": 9}],
    "pretrain": [{"data_path": "DATA", "exp_dir": "OUT/run", **TRAINING, "max_steps": 5, "profile": True}],
    "finetune": [{"data_path": "DATA", "exp_dir": "OUT/run", **TRAINING, "snapshot_every": 1}],
    "knn": [{"data_path": "DATA", "init_weight": "W", "exp_dir": "OUT/scores"}],
    "linear": [{"data_path": "DATA", "init_weight": "W", "exp_dir": "OUT/scores", "out": "OUT/head.pth"}],
    "anomaly": [
        {"data_path": "DATA", "init_weight": "W", "good_class": "a", "false_alarms": 0.2, "out": "OUT/head.pth"}
    ],
    "segment": [{"data_path": "MASKED", "exp_dir": "OUT/run", **TRAINING}],
    "detect": [{"data_path": "BOXED", "exp_dir": "OUT/run", **TRAINING}],
    "select": [{"data_path": "DATA", "init_weight": "W", "count": 2, "out": "OUT/next.csv"}],
    "compare": [{"data_path": "DATA", "init_weight": "W", "out": "OUT/page.html"}],
    "embed": [{"data_path": "DATA", "init_weight": "W", "out": "OUT/features.npz", "exp_dir": "OUT/scores"}],
    "predict": [
        {"data_path": "DATA", "init_weight": "W", "out": "OUT/labels.csv", "exp_dir": "OUT/scores"},
        {"data_path": "MASKED", "init_weight": "SEGMENTER", "out": "OUT/masks"},
    ],
    "export": [
        {"init_weight": "W", "format": "onnx", "out": "OUT/model"},
        *(
            {"init_weight": "RESNET", "format": name, "out": "OUT/model"}
            for name in ("timm", "torchvision", "transformers", "detectron2")
        ),
    ],
    "check": [{"data_path": "DATA", "out": "OUT/checked", "dump": True}],
    "pack": [{"data_path": "DATA", "out": "OUT/packed"}],
    "report": [{"exp_dir": "OUT/run"}],
}
THEIRS = b"a user's own work\n"


@pytest.fixture(scope="module")
def places(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    torch.manual_seed(0)
    make_run(folder / "classifier", classes=["a", "b"], pixel_range=None)
    make_run(folder / "resnet", "resnet18")
    masked = make_masked(folder / "masked", 6)
    make_boxed(folder / "boxed", 6)
    diptych.segment(exp_dir=folder / "segmenter", data_path=masked, **TRAINING)
    weights = {"W": folder / "classifier", "RESNET": folder / "resnet", "SEGMENTER": folder / "segmenter"}
    return {"DATA": make_images(folder / "data", 6), "MASKED": masked, "BOXED": folder / "boxed", **weights}


def test_every_command_has_its_calls():
    assert CALLS.keys() == COMMANDS.keys() - {"label"}  # which serves until it is stopped, and replaces nothing


@pytest.mark.parametrize(("command", "flags"), [(command, flags) for command in CALLS for flags in CALLS[command]])
def test_a_users_file_survives_in_the_place_of_each_output(command, flags, places, tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "DOWNLOADS", ())
    monkeypatch.setattr(runs, "steps_within", lambda *_: 1)
    out = tmp_path / "out"
    flags = {name: places.get(value, str(value).replace("OUT", str(out))) for name, value in flags.items()}
    if command == "report":
        diptych.pretrain(exp_dir=tmp_path / "start/run", data_path=places["DATA"], **TRAINING)
        (tmp_path / "start/run/report.html").unlink()

    def start_anew():
        shutil.rmtree(out, ignore_errors=True)
        (tmp_path / "start").mkdir(exist_ok=True)
        return set(shutil.copytree(tmp_path / "start", out).rglob("*"))

    before = start_anew()
    getattr(diptych, command)(**flags)
    written = [path for path in sorted(set(out.rglob("*")) - before) if path.is_file()]
    if command in ("linear", "anomaly"):  # what was trained is never replaced unasked
        (out / "head.pth").unlink()
    getattr(diptych, command)(**flags)  # again, over its own output
    assert written and not [path for path in written if path.name.endswith(".partial")]

    # A log is only appended to. All logs are tried in one call, since it does the whole work.
    is_log = ("_backup.txt", "_log.txt", "eval_results.txt", "scores/metrics.jsonl", ".lock", ".diptych-output")
    logs = [path for path in written if str(path).endswith(is_log) or "tfevents" in path.name]
    for planted in [*([path] for path in written if path not in logs), logs]:
        start_anew()
        for path in planted:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(THEIRS if path.name != ".lock" else b"")
        if planted is logs:
            if logs:
                getattr(diptych, command)(**flags)
            assert all(path.read_bytes().startswith(THEIRS) for path in logs if path.name != ".lock")
            continue
        present = set(out.rglob("*"))
        with pytest.raises(diptych.UserError, match=r"--overwrite|no Diptych checkpoint"):
            getattr(diptych, command)(**flags)
        assert planted[0].read_bytes() == THEIRS and set(out.rglob("*")) == present, planted

    start_anew()
    replaced = next((path for path in reversed(written) if path not in logs), None)
    if replaced:
        replaced.parent.mkdir(parents=True, exist_ok=True)
        replaced.write_bytes(THEIRS)
        getattr(diptych, command)(**flags, overwrite=True)
        assert replaced.read_bytes() != THEIRS


@pytest.mark.parametrize("command", [name for name in CALLS if "." in CALLS[name][0].get("out", "")])
def test_no_input_is_replaced_even_with_overwrite(command, places, tmp_path):
    data = shutil.copytree(places["DATA"], tmp_path / "data")
    table, config, link = tmp_path / "labels.csv", tmp_path / "mine.yaml", tmp_path / "link"
    table.write_text("path,label\n" + "".join(f"{path},{path.parent.name}\n" for path in data.glob("*/*.png")))
    config.write_text("seed: 1\n")
    link.symlink_to(data)
    flags = {"init_weight": places["W"], "overwrite": True} | ({"count": 2} if command == "select" else {})
    for data_path, out in [
        (data, data / "a/000.png"),
        (data, link / "a/000.png"),
        (table, data / "a/000.png"),
        (table, table),
        (data, config),
        (data, places["W"] / "checkpoint.pth"),
    ]:
        before = out.read_bytes()
        with pytest.raises(diptych.UserError, match="one of this command's inputs"):
            getattr(diptych, command)(data_path=data_path, config=config, out=out, **flags)
        assert out.read_bytes() == before


def test_a_config_in_the_run_folder_is_never_rewritten(places, tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text("# mine\nbs: 4\n")
    flags = {"exp_dir": tmp_path, "data_path": places["DATA"], "config": config}
    with pytest.raises(diptych.UserError, match="one of this command's inputs"):
        diptych.pretrain(**flags, overwrite=True)
    assert config.read_text() == "# mine\nbs: 4\n"

    config.unlink()
    diptych.pretrain(**flags | TRAINING | {"config": None, "max_steps": 2, "stop_after_steps": 1})
    config.write_text(annotated := config.read_text() + "# a note\n")
    assert diptych.pretrain(**flags).finished and config.read_text() == annotated


def test_predictions_that_were_corrected_by_hand_are_the_users(places, tmp_path):
    flags = {"data_path": places["DATA"], "init_weight": places["W"], "out": tmp_path / "labels.csv"}
    label = diptych.predict(**flags).labels[0]
    corrected = flags["out"].read_bytes().replace(f",{label},".encode(), b",mine,", 1)
    flags["out"].write_bytes(corrected)
    with pytest.raises(diptych.UserError, match="--overwrite"):
        diptych.predict(**flags)
    assert flags["out"].read_bytes() == corrected


def test_a_users_files_of_the_same_formats_are_not_taken_for_outputs(places, tmp_path):
    np.savez(tmp_path / "features.npz", features=np.ones(2), paths=np.ones(2))
    (tmp_path / "labels.csv").write_text("path,label,confidence\na.png,cat,0.9\n")
    torch.save(torch.nn.Linear(1, 1).state_dict(), tmp_path / "mine.pth")
    Image.new("RGB", (4, 4)).save(tmp_path / "preview.png")
    frozen = {"data_path": places["DATA"], "init_weight": places["W"]}
    for call in [
        lambda: diptych.embed(**frozen, out=tmp_path / "features.npz"),
        lambda: diptych.predict(**frozen, out=tmp_path / "labels.csv"),
        lambda: diptych.export(init_weight=places["RESNET"], format="torchvision", out=tmp_path / "mine.pth"),
        lambda: diptych.check(data_path=places["DATA"], out=tmp_path),
    ]:
        with pytest.raises(diptych.UserError, match="--overwrite"):
            call()
