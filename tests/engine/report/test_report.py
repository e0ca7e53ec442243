"""The verdicts, and the page that carries them."""

import base64
import io
import json
import math
import os
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from sklearn.metrics import confusion_matrix
from torch import nn

from conftest import TINY, make_images, monitor_of, run_main, score
from diptych.configs.errors import UserError
from diptych.engine.report import run_page
from diptych.engine.report.history import RunHistory, read_history
from diptych.engine.report.pictures import picture_rows
from diptych.engine.store.run import report_data
from diptych.engine.tasks import report_of
from diptych.engine.tasks.classes import report as classes_report
from diptych.models.backbones.description import describe
from diptych.models.backbones.raw_pixels import RawPixels

TRAINING = {"loss": 4.0, "chance_loss": 6.9, "pos_cos": 0.8, "neg_cos": 0.1, "data_wait": 0.1, "lr": 0.1}
PUBLIC = {"init_weight": "timm:resnet18"}
FINETUNE = {"method": "finetune"}


def judge(run):
    return report_of(run).judge(run)


def write_report(folder):
    return run_page.write_report(folder, report_of(read_history(folder)))


def history(gain=None, steps=200, images=5000, settings=None, training=None, **last):
    """A run whose kNN starts at 60% and gains so many points, give or take 2. None: it has no labels."""
    scores = [{"step": 0, "effective_rank": 80.0}, {"step": steps, "effective_rank": 40.0}]
    if gain is not None:
        scores[0]["knn_top1"] = 60.0
        scores[1] |= {"knn_top1": 60.0 + gain, "gain": gain, "gain_margin": 2.0}
        if settings == FINETUNE:
            scores[1] |= {"val_top1": 60.0 + gain, "val_balanced": 50.0}
    scores[1] |= last
    rows = [TRAINING | {"step": step} | (training or {}) for step in range(steps // 5, steps + 1, steps // 5)]
    return RunHistory(rows, scores, settings or {}, images, queries=1000, commonest_share=55.0)


@pytest.mark.parametrize(
    ("run", "kind", "words"),
    [
        (history(8), "better", "68.0%, against 60.0% for the starting weights (+8.0 ± 2.0 points)"),
        (history(1.9), "no better", "No better than the starting weights"),
        (history(-1.9), "no better", "Train for longer"),
        (history(-5), "worse", "55.0%, against 60.0%"),
        (history(8, settings=PUBLIC), "better", "Better than the starting weights"),
        (history(-5, settings=PUBLIC), "worse", "Use the download"),
        (history(), "cannot tell", "without labels"),
        (history(8, step=0), "cannot tell", "Too early"),
        (history(knn_top1=70.0), "cannot tell", "not scored on the same images"),
        (history(-30, training={"neg_cos": 0.999}), "collapsed", "same embedding"),
        (history(effective_rank=1.1), "collapsed", "hardly vary"),
        (history(0, training={"loss": 6.89}), "collapsed", "no lower than guessing"),
        (history(training={"loss": None}), "collapsed", "finite"),
        (history(8, training={"neg_cos": 0.999}), "better", "sign of collapse"),
        (history(0, steps=10, training={"neg_cos": 0.999, "loss": 6.9}), "no better", "too few to expect much"),
        (history(0, images=300), "starved of data", "300 images are few"),
        (history(0, images=300, settings=PUBLIC), "no better", "Use the download"),
        (history(8, images=300), "better", "300 images are few"),
        (history(0, training={"data_wait": 0.8}), "starved of data", "80% of its time waiting"),
        (history(8, raw_pixel_knn_top1=75.0), "worse", "Worse than raw pixels"),
        (history(8, settings={"max_steps": 900}), "better", "unfinished, at step 200 of 900"),
        (history(20, images=100, settings=FINETUNE, effective_rank=1.2), "better", "80.0% on 1,000 held-out images"),
        (history(-9, settings=FINETUNE), "worse", "commonest class would score 55.0%"),
        (history(8, settings=FINETUNE, val_top1=56.0), "no better", "commonest class"),
    ],
)
def test_verdicts(run, kind, words):
    verdict = judge(run)
    assert verdict.kind == kind and verdict.advice
    assert words in " ".join([verdict.headline, *verdict.findings, *verdict.advice])


class Page(HTMLParser):
    """What a browser would make of report.html."""

    def __init__(self, folder):
        super().__init__()
        self.tags, self.attributes, self.text = [], [], ""
        self.feed((folder / "report.html").read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data

    def values(self, *names):
        return [value for name, value in self.attributes if name in names]


def write_run(folder, rows, **settings):
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "config.yaml").write_text(yaml.safe_dump(settings))


def test_odd_names_stay_text_and_the_page_needs_nothing_else(tmp_path):
    classes, name = ["<script>alert(1)", "{{ 7 * 7 }} &amp; ü"], '"><img src=x onerror=alert(2)>'
    for seed, side in enumerate(("train", "val")):
        for file in sorted(make_images(tmp_path / "data" / side, 5, classes=classes, seed=seed).glob("*/*")):
            file.rename(file.with_name(name + os.fsdecode(b"\xe9") + file.name))  # and not valid UTF-8
    monitor, head = monitor_of(tmp_path / "data", method="finetune"), nn.Linear(768, 2)
    encoder = RawPixels()
    encoder.description = describe("mini4")
    rows = [{"step": step} | score(monitor, encoder, step, head) for step in (0, 5)]
    views = list(picture_rows({"": torch.zeros(3, 16, 16, 3, dtype=torch.uint8)}).values())
    report_data.save(tmp_path, monitor.report_data(encoder, 5) | {"views": views})
    write_run(tmp_path, [*rows, TRAINING | {"step": 5}], exp_name="</title><iframe>", model="<u>", **FINETUNE)
    write_report(tmp_path)

    page = Page(tmp_path)
    assert not {"script", "iframe", "u", "link", "object"} & set(page.tags)
    assert not [attribute for attribute, _ in page.attributes if attribute.startswith("on")]
    assert all(text in page.text for text in (*classes, "</title><iframe>", "Confusion matrix", "chance"))
    assert any(name in title for title in page.values("title"))
    assert all(link.startswith("#") for link in page.values("href", "xlink:href"))
    assert "@import" not in page.text and "url(" not in page.text
    sources = [source.removeprefix("data:image/jpeg;base64,") for source in page.values("src")]
    mistakes = round(10 * (1 - rows[-1]["val_top1"] / 100))
    assert len(sources) == 3 + 6 * 13 + mistakes  # the views, and six images with six neighbours before and after
    assert {Image.open(io.BytesIO(base64.b64decode(source, validate=True))).size for source in sources} == {(16, 16)}


class Stripes(nn.Module):
    """Tells the test images' two classes apart perfectly, by the direction in which their pixels vary."""

    def forward(self, images_bchw):
        return torch.stack([images_bchw.diff(dim=axis).abs().mean((1, 2, 3)) for axis in (2, 3)], 1)


def test_the_gain_is_against_step_0_on_the_same_images_also_after_a_resume(images, tmp_path):
    first, resumed, elsewhere = monitor_of(images), monitor_of(images), monitor_of(images / "train")
    start = score(first, RawPixels(1), 0)
    torch.save(first.state_dict(), tmp_path / "state")
    for monitor in (resumed, elsewhere):
        monitor.load_state_dict(torch.load(tmp_path / "state", weights_only=True))
    end = score(resumed, Stripes(), 9)
    assert start["knn_top1"] < end["knn_top1"] == 100 and end["gain"] == pytest.approx(100 - start["knn_top1"])
    assert "gain" not in score(elsewhere, Stripes(), 9)


def test_the_confusion_matrix_matches_scikit_learn_and_keeps_every_image(monkeypatch):
    labels_n, predicted_n = np.random.default_rng(0).integers(5, size=(2, 200))
    predicted_n[labels_n == 1] = 1
    expected = confusion_matrix(labels_n, predicted_n)
    assert classes_report.confusion_table(predicted_n, labels_n, "abcde")["counts"] == expected.tolist()
    monkeypatch.setattr(classes_report, "SHOWN_CLASSES", 4)
    table = classes_report.confusion_table(predicted_n, labels_n, "abcde")
    assert table["classes"] == list("acde") and table["counts"] == expected[[0, 2, 3, 4]][:, [0, 2, 3, 4, 1]].tolist()


def test_a_killed_diverged_run_with_another_commands_rows_is_still_judged(tmp_path):
    rows = [{"step": 0, "effective_rank": 9.0}, *({"step": step, "loss": math.nan} for step in (1, 2, 3))]
    write_run(tmp_path, [*rows, {"step": 3, "command": "knn", "effective_rank": 9.0, "gain": 9, "gain_margin": 1}])
    with open(tmp_path / "metrics.jsonl", "a") as file:
        file.write('{"step": 4, "lo')
    assert write_report(tmp_path).headline == "Collapsed: the loss is no longer a finite number."


def test_what_is_no_run_or_is_damaged_is_refused(tmp_path):
    with pytest.raises(UserError, match="no metrics"):
        write_report(tmp_path)
    write_run(tmp_path, [{"step": 0, "effective_rank": 9.0}])
    for file, content, message in [
        ("config.yaml", "[", "Restore"),
        ("report_data.json", "{", "Delete it"),
        ("report_data.json", '{"format_version": 99}', "Upgrade"),
    ]:
        (tmp_path / file).write_text(content)
        with pytest.raises(UserError, match=message):
            write_report(tmp_path)
    assert not (tmp_path / "report.html").exists()


def test_a_stopped_run_without_labels_leaves_a_report_that_the_command_draws_again(tmp_path, monkeypatch):
    monkeypatch.setenv("DIPTYCH_TEST_CHARTS", "1")
    data, run = make_images(tmp_path / "data", 20, classes=()), tmp_path / "run"
    run_main("--exp_dir", run, "--data_path", data, *TINY, "--max_steps", 9, "--stop_after_steps", 4, "--eval_every", 2)
    text = Page(run).text
    assert all(words in text for words in ("without labels", "step 4 of 9", "Sample views", "After: step 4", "chance"))
    data.rename(tmp_path / "gone")
    (run / "report.html").unlink()
    run_main("report", "--exp_dir", run)
    assert Page(run).text == text
