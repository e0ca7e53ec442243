"""What every task in the registry must do: train, resume, and give one answer by predict, load_model and ONNX."""

import csv
import shutil
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest
from box_files import boxes_in, make_boxed
from PIL import Image

import diptych
from conftest import ROOT, assert_same_run, make_images, make_masked, make_measured, rows, run_main
from diptych.configs.tasks import FITTED_TASKS, TASKS
from diptych.engine.evaluation.scores import describe

FLAGS = ("--max_steps", 30, "--bs", 8, "--bn_group_size", 2, "--log_every", 1, "--precision", "fp64")


class Example(NamedTuple):
    """An answer is an array, in each of the three ways to get one."""

    make_data: Callable  # from a folder and a seed
    score: str
    out: str
    of_predict: Callable  # from its --out, and an image's name
    of_answer: Callable
    of_onnx: str  # the output
    tolerance: float = 1e-4


def probabilities_in(table, name):
    with table.open() as file:
        [row] = (row for row in csv.DictReader(file) if row["path"] == name)
    return np.array([float(cell) for column, cell in row.items() if column.startswith("p_")])


def numbers_in(table, name):
    with table.open() as file:
        [row] = (row for row in csv.DictReader(file) if row["path"] == name)
    return np.array([float(row["value"])])


EXAMPLES = {
    "classes": Example(
        lambda folder, seed: make_images(folder, 6, classes="abc", seed=seed),
        "top1",
        "labels.csv",
        probabilities_in,
        lambda answer: np.array(list(answer.probabilities.values())),
        "probabilities",
    ),
    "labels": Example(
        lambda folder, seed: make_measured(folder, 18, ["tags"], seed),
        "map",
        "labels.csv",
        probabilities_in,
        lambda answer: np.array(list(answer.probabilities.values())),
        "probabilities",
    ),
    "numbers": Example(
        lambda folder, seed: make_measured(folder, 18, ["weight"], seed),
        "mae",
        "numbers.csv",
        numbers_in,
        lambda answer: np.array([answer.value]),
        "value",
    ),
    "masks": Example(
        lambda folder, seed: make_masked(folder, 12, seed=seed),
        "miou",
        "masks",
        lambda folder, name: np.array(Image.open(folder / f"{name}.png")),
        lambda answer: answer.mask,
        "mask",
    ),
    "boxes": Example(
        lambda folder, seed: make_boxed(folder, 12, seed=seed),
        "ap",
        "boxes.csv",
        boxes_in,
        lambda answer: answer.boxes,
        "boxes",
        tolerance=0.01,
    ),
}


def test_every_task_has_its_example():
    """A task that is fitted without the loop has no run to test here, and so a file of its own."""
    assert EXAMPLES.keys() == TASKS.keys()
    assert all((ROOT / f"tests/engine/tasks/test_{command}.py").exists() for command in FITTED_TASKS.values())


@pytest.fixture(scope="module", params=TASKS)
def trained(request, teacher, tmp_path_factory):
    """The example, the words of its command, its data with train/, val/ and test/, and a finished run."""
    folder, example = tmp_path_factory.mktemp(request.param), EXAMPLES[request.param]
    for seed, side in enumerate(("train", "val", "test")):
        example.make_data(folder / "data" / side, seed)
    words = (TASKS[request.param], "--data_path", folder / "data", "--init_weight", teacher, *FLAGS)
    run_main(*words, "--exp_dir", folder / "run")
    return example, words, folder / "data", folder / "run"


def test_it_resumes_on_other_ranks_to_the_same_run(trained, tmp_path):
    _, words, _, run = trained
    run_main(*words, "--exp_dir", tmp_path, "--stop_after_steps", 3, ranks=2)
    run_main(words[0], "--exp_dir", tmp_path)
    assert_same_run(run, tmp_path, 1e-6)


@pytest.mark.parametrize("side", ["val", "test"])
def test_the_folder_stands_for_the_weights_whose_score_is_stated(side, trained, tmp_path):
    example, _, data, folder = trained
    run, name = diptych.report(exp_dir=folder), f"{side}_{example.score}"
    found = diptych.predict(data_path=data / side, init_weight=folder, out=tmp_path / example.out).scores
    for end in ("", "_low", "_high"):
        assert run.scores[name + end] == pytest.approx(found[f"predict_{example.score}{end}"], abs=0.05)
    assert run.scores[f"{name}_low"] < run.scores[f"{name}_high"] and run.scores[f"{side}_images"] in (12, 18)
    assert run.scores[f"{side}_constant_{example.score}"] > 0
    assert describe(run.scores, side, example.score).partition(" on ")[0] in (folder / "report.html").read_text()
    assert len(rows(folder, f"test_{example.score}")) == 1


def test_predict_load_model_and_onnx_agree(trained, tmp_path):
    example, _, data, run = trained
    (tmp_path / "new").mkdir()
    for number, size in enumerate([(32, 24), (41, 19), (130, 37), (49, 100)]):
        picture = Image.open(sorted(data.glob("val/[ai]*/*.png"))[number])
        sheet = np.tile(picture, (7, 9, 1))[: size[1], : size[0]]
        Image.fromarray(sheet).convert("L" if number == 1 else "RGB").save(tmp_path / f"new/{number}.png")
    out, extra = tmp_path / example.out, {"probabilities": True} if example.of_onnx == "probabilities" else {}
    names = diptych.predict(data_path=tmp_path / "new", init_weight=run, out=out, **extra).paths
    model, printed = diptych.load_model(run), {}
    exec(
        diptych.export(init_weight=run, format="onnx", with_preprocessing=True, out=tmp_path / "m.onnx").usage, printed
    )
    assert len(names) == 4 and printed["classes"] == model.classes
    for name in names:
        path = tmp_path / "new" / name
        answers = map(example.of_answer, model([path, str(path), Image.open(path), np.array(Image.open(path))]))
        [from_onnx] = printed["session"].run([example.of_onnx], {"image": printed["read"](path)})
        expected = example.of_predict(out, name)
        for found in (*answers, from_onnx.reshape(expected.shape)):
            assert found.shape == expected.shape
            assert np.sum(np.abs(found - expected) > example.tolerance) <= 0.002 * expected.size
    assert any(example.of_predict(out, name).size for name in names)


def test_a_finished_run_refuses_other_data_and_restores_damaged_files(trained, tmp_path):
    example, words, data, run = trained
    command, folder = getattr(diptych, words[0]), shutil.copytree(run, tmp_path / "run")
    with pytest.raises(diptych.UserError, match="finished, and it learned from other data"):
        command(exp_dir=folder, data_path=example.make_data(tmp_path / "other", 9))
    (folder / "encoder.pth").unlink()
    for name in ("best.pth", "last.pth"):
        content = bytearray((folder / name).read_bytes())
        content[len(content) // 2 : len(content) // 2 + 200] = bytes(range(200))
        (folder / name).write_bytes(content)
    assert command(exp_dir=folder, data_path=data).scores == diptych.report(exp_dir=run).scores
    image = next(data.glob("val/[ai]*/*.png"))
    for name in ("", "last.pth"):
        np.testing.assert_array_equal(*(example.of_answer(diptych.load_model(w / name)(image)) for w in (run, folder)))
    assert (folder / "encoder.pth").read_bytes() == (run / "encoder.pth").read_bytes()
