"""--tracker, against wandb in its offline mode and mlflow with a local database."""

import http.server
import json
import os
import signal
import sqlite3
import struct
import sys
import threading
import time
from contextlib import closing
from pathlib import Path

import pytest

import diptych
from conftest import TINY, Launch, checkpoint, losses, rows, run_main
from diptych.engine.store.run import tracked_runs
from diptych.engine.tracking import services, tracker

SMALL = {"model": "ws_mini4", "input_size": 16, "bs": 8, "bn_group_size": 2, "log_every": 1, "dataloader_workers": 0}


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    for kind in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{kind}_DIR", str(tmp_path / "wandb_home"))
    monkeypatch.chdir(tmp_path)


def kill_after_step_5():
    """The checkpoint is then at step 3, and the tracker has step 5."""
    from diptych.engine.training.run_logger import RunLogger

    log_step = RunLogger.log_step

    def log_and_die(self, step, *args):
        log_step(self, step, *args)
        if step == 5:
            os.kill(os.getpid(), signal.SIGKILL)

    RunLogger.log_step = log_and_die


def killed_run(images, folder, name):
    flags = ("--data_path", images, "--exp_dir", folder, "--max_steps", 8, "--save_every", 3, "--tracker", name)
    run_main(*TINY, *flags, "--dataloader_workers", 0, before=kill_after_step_5, check=False)
    deadline = time.monotonic() + 90
    while tracked_runs.read(folder, name).training_step < 5:
        assert time.monotonic() < deadline, (folder / tracker.LOG_NAME).read_text()
        time.sleep(0.1)
    assert checkpoint(folder)["step"] == 3
    return folder


def wandb_records(path):
    """An offline run is a LevelDB log: after a header, blocks of 32 KB that hold pieces of protobuf records."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, place, pieces = path.read_bytes(), 7, b""
    while place + 7 <= len(data):
        if (left := -place % 32768) and left < 7:
            place += left
            continue
        _, length, kind = struct.unpack_from("<IHB", data, place)
        pieces += data[place + 7 : place + 7 + length]
        place += 7 + length
        if kind in (1, 4):  # a whole record, or its last piece
            yield Record.FromString(pieces)
            pieces = b""


def wandb_contents(folder):
    """The ids, the settings and the logged rows of all offline launches in `folder`."""

    def as_dict(items):
        return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}

    records = [record for path in sorted(folder.glob("wandb/offline-*/*.wandb")) for record in wandb_records(path)]
    runs = [record.run for record in records if record.HasField("run")]
    history = [as_dict(record.history.item) for record in records if record.HasField("history")]
    return {run.run_id for run in runs}, as_dict(runs[0].config.update), history


def resume_beside_an_open_wandb_run(folder):
    import wandb

    (folder.parent / "mine").mkdir()
    with wandb.init(dir=folder.parent / "mine") as mine:
        mine.log({"mine": 1})
        diptych.pretrain(exp_dir=folder, log_every=1, save_every=2)
        assert wandb.run is mine
        wandb.log({"mine": 2})
    wandb.teardown()


def test_wandb_gets_each_row_once_across_a_kill_and_the_users_own_run_gets_none(images, tmp_path):
    folder = killed_run(images, tmp_path / "run", "wandb")
    result = Launch(resume_beside_an_open_wandb_run, (folder,)).wait()
    assert result.code == 0 and "The tracker" not in result.output, result.output

    ids, settings, history = wandb_contents(folder)
    assert ids == {tracked_runs.read(folder, "wandb").id} and (settings["bs"], settings["method"]) == (8, "moco")
    assert [(row["step"], row["train/loss"]) for row in history if "train/loss" in row] == losses(folder)
    scores = [(row["step"], row["eval/knn_top1"]) for row in history if "eval/knn_top1" in row]
    assert scores == [(row["step"], row["knn_top1"]) for row in rows(folder, "knn_top1")]
    assert [row.get("mine") for row in wandb_contents(tmp_path / "mine")[2]] == [1, 2]


def test_mlflow_gets_each_row_once_across_a_kill_and_from_one_of_two_ranks(images, tmp_path, monkeypatch):
    folder = killed_run(images, tmp_path / "run", "mlflow")
    before = losses(folder)
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    assert "The tracker" not in run_main("--exp_dir", folder, "--save_every", 2, ranks=2).output

    with closing(sqlite3.connect(tmp_path / "mlflow.db")) as store:
        runs = store.execute("select run_uuid, name, status from runs").fetchall()
        settings = dict(store.execute("select key, value from params"))
        logged = store.execute("select step, value from metrics where key = 'train/loss' order by step").fetchall()
        scored = store.execute("select step from metrics where key = 'eval/knn_top1' order by step").fetchall()
    assert runs == [(tracked_runs.read(folder, "mlflow").id, "run", "FINISHED")]
    assert (settings["bs"], settings["save_every"]) == ("8", "3")
    assert logged == before + losses(folder)[5:] and len(logged) == 8
    assert [step for (step,) in scored] == [row["step"] for row in rows(folder, "knn_top1")]
    assert not list(Path.cwd().iterdir())


FAULTY_WANDB = """
import os, time
def call(name):
    if name == {call!r}:
        {fault}
class Run:
    id = "abc"
    def define_metric(self, *args, **options): pass
    def log(self, row): call("log")
    def finish(self, exit_code): call("finish")
def init(**options):
    call("init")
    return Run()
Settings = dict
"""


@pytest.mark.parametrize(
    ("call", "fault", "warning"),
    [
        ("init", "raise ConnectionError('no route')", "failed (ConnectionError: no route)"),
        ("log", "raise ValueError('refused')", "failed (ValueError: refused)"),
        ("log", "time.sleep(600)", "did not finish"),
        ("finish", "os._exit(9)", "failed"),
    ],
)
def test_a_tracker_that_fails_or_hangs_costs_one_warning(call, fault, warning, images, tmp_path, monkeypatch, capsys):
    (tmp_path / "wandb.py").write_text(FAULTY_WANDB.format(call=call, fault=fault))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    if "sleep" in fault:
        monkeypatch.setattr(tracker, "CLOSING_SECONDS", 1.0)
    run = diptych.pretrain(exp_dir="run", data_path=images, max_steps=2, tracker="wandb", **SMALL)
    said = capsys.readouterr().err
    assert run.finished and said.count("The tracker") == 1 and f"The tracker wandb {warning}" in said


@pytest.mark.parametrize(
    ("name", "missing", "command"),
    [("wandb", "wandb", "wandb"), ("mlflow", "mlflow", "mlflow-skinny"), ("mlflow", "alembic", "alembic")],
)
def test_a_missing_library_is_named_before_anything_is_written(name, missing, command, images, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, missing, None)
    with pytest.raises(diptych.UserError, match=f"`pip install {command}`"):
        diptych.pretrain(exp_dir="run", data_path=images, tracker=name, **SMALL)
    assert not list(tmp_path.iterdir())


def test_a_folder_that_starts_anew_forgets_its_tracked_run(images, tmp_path):
    folder = tmp_path / "run"
    folder.mkdir()
    tracked_runs.write(folder, "wandb", tracked_runs.TrackedRun("earlier", training_step=7))
    diptych.pretrain(exp_dir=folder, data_path=images, stop_after_steps=0, **SMALL)
    assert tracked_runs.read(folder, "wandb") == tracked_runs.TrackedRun()


def track_into_a_deleted_experiment(folder):
    import mlflow

    client = mlflow.MlflowClient()
    client.delete_experiment(client.create_experiment("diptych"))
    names = ["eval/iou_A+", "eval/iou_A*", "eval/iou_a/../b", "eval/iou_" + "x" * 300, "eval/iou_Straße 1"]
    for _ in range(2):
        service = services.Mlflow(folder, "run", {}, tracked_runs.TrackedRun())
    service.log([(1, {name: float(number) for number, name in enumerate(names)})])
    run = client.get_run(service.run_id)
    assert client.get_experiment(run.info.experiment_id).name == "diptych-2"
    assert sorted(run.data.metrics.values()) == [0, 1, 2, 3, 4] and names[-1] in run.data.metrics


def test_mlflow_tracks_after_its_experiment_was_deleted_and_takes_any_class_name(tmp_path):
    result = Launch(track_into_a_deleted_experiment, (tmp_path,)).wait()
    assert result.code == 0, result.output


class EmptyWandbServer(http.server.BaseHTTPRequestHandler):
    """It knows no earlier run, as when that was deleted or is in another project."""

    def do_POST(self):
        request = self.rfile.read(int(self.headers["Content-Length"]))
        name = json.loads(request).get("variables", {}).get("name") if b"upsertBucket" in request else None
        project = {"id": "1", "name": "diptych", "entity": {"id": "1", "name": "me"}}
        data = {
            "viewer": {"id": "1", "entity": "me", "username": "me", "flags": "{}", "teams": {"edges": []}},
            "model": project | {"bucket": None},
            "createRunFiles": {"runID": "1", "uploadHeaders": [], "files": []},
            "upsertBucket": {"bucket": {"id": "1", "name": name, "project": project}, "inserted": True},
        }
        answer = json.dumps({"data": data}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    def log_message(self, *args):
        pass


def resume_a_lost_wandb_run(folder):
    import wandb

    service = services.Wandb(folder, "run", {}, tracked_runs.TrackedRun("lost", training_step=7, score_step=5))
    service.finish("finished")
    wandb.teardown()
    assert service.tracked.id != "lost" and service.tracked == tracked_runs.TrackedRun(service.run.id)


def test_a_wandb_run_that_is_gone_is_replaced_by_one_that_gets_every_row(tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), EmptyWandbServer) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("WANDB_MODE", "online")
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        result = Launch(resume_a_lost_wandb_run, (tmp_path,)).wait()
        server.shutdown()
    assert result.code == 0, result.output
