"""Going on from trained weights: the safe defaults, low-rank updates, other channels, and a teacher."""

import json
import shutil

import pytest
import torch
import yaml
from test_transformers_weights import save_model

import diptych
from conftest import TINY, assert_same_run, checkpoint, make_images, method_flags, refused, rows, run_main, slow_except
from diptych.models.methods import METHODS


@pytest.fixture(scope="module")
def vit(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vit")
    save_model("dinov2", folder, num_hidden_layers=3, image_size=16, patch_size=4)
    return folder


def weights_of(init_weight, **flags):
    return diptych.load_encoder(init_weight, **flags).network.state_dict()


def changed_keys(before, after):
    assert before.keys() == after.keys()
    return {key for key in before if not torch.equal(before[key], after[key])}


@pytest.mark.parametrize("method", ["dino", "lejepa", "mae"])
def test_with_no_other_flag_only_the_last_third_learns_and_the_report_shows_patches(method, vit, images, tmp_path):
    run_main("--method", method, "--init_weight", vit, "--max_steps", 6, "--data_path", images, "--exp_dir", tmp_path)
    changed = changed_keys(weights_of(vit), weights_of(tmp_path))
    assert "blocks.2.attn.qkv.weight" in changed and all(key.startswith(("blocks.2.", "norm.")) for key in changed)
    settings = yaml.safe_load((tmp_path / "config.yaml").read_text())
    assert settings["backbone_lr_scale"] == 0.1 and settings["head_warmup"] > 0 and len(rows(tmp_path, "gain")) >= 3
    page = (tmp_path / "report.html").read_text()
    assert "Patch features" in page and ("Reconstructions" in page) == (method == "mae")


def scores_that_rise_and_fall():
    from diptych.engine.tasks.shared.knn_monitor import KnnMonitor

    def score_run(self, modules, step, check_stop):
        top1 = {0: 60.0, 2: 90.0, 4: 70.0, 6: 30.0}[step]
        return {"knn_top1": top1, "effective_rank": 5.0} | ({"gain": top1 - 60, "gain_margin": 5.0} if step else {})

    KnnMonitor.score_run = score_run


def test_a_score_below_the_start_is_announced_and_the_best_weights_remain(vit, images, tmp_path):
    flags = ("--method", "dino", "--init_weight", vit, "--max_steps", 6, "--eval_every", 2, "--snapshot_every", 2)
    output = run_main(*flags, "--data_path", images, "--exp_dir", tmp_path, before=scores_that_rise_and_fall).output
    assert output.count("below that of the starting weights") == 1 and "in best_encoder.pth, from step 2" in output
    assert "best_encoder.pth" in (tmp_path / "report.html").read_text()
    best = weights_of(tmp_path / "best_encoder.pth")
    assert not changed_keys(best, weights_of(tmp_path / "checkpoint-00000002.pth"))
    assert changed_keys(best, weights_of(tmp_path))


def test_low_rank_updates_change_query_and_value_by_that_rank_and_are_merged(vit, images, tmp_path):
    flags = ("--method", "dino", "--init_weight", vit, "--lora_rank", 2, "--train_blocks", 1, "--max_steps", 4)
    flags += ("--data_path", images, "--bs", 8)
    run_main(*flags, "--exp_dir", tmp_path / "whole")
    run_main(*flags, "--exp_dir", tmp_path / "parts", "--stop_after_steps", 2)
    run_main(*flags, "--exp_dir", tmp_path / "parts", "--grad_checkpoint")
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    before, after = weights_of(vit), torch.load(tmp_path / "whole/encoder.pth")
    assert not changed_keys(after, weights_of(tmp_path / "whole"))
    in_first_block = {key.removeprefix("blocks.0.") for key in changed_keys(before, after) if "blocks.0." in key}
    assert in_first_block == {"attn.qkv.weight", "norm1.weight", "norm1.bias", "norm2.weight", "norm2.bias"}
    updates = (after["blocks.0.attn.qkv.weight"] - before["blocks.0.attn.qkv.weight"]).chunk(3)
    assert [int(torch.linalg.matrix_rank(update, atol=1e-6)) for update in updates] == [2, 0, 2]


@pytest.mark.parametrize("method", slow_except(METHODS, "moco", "dino", "mae"))
def test_every_method_trains_low_rank_updates_and_saves_a_plain_network(method, images, teacher, tmp_path):
    flags = (*TINY, *method_flags(method, teacher), "--data_path", images, "--max_steps", 3)
    run_main(*flags, "--lora_rank", 2, "--exp_dir", tmp_path, ranks=2)
    updates = [value for key, value in checkpoint(tmp_path)["module"].items() if key.endswith("0.up")]
    assert updates and any(update.any() for update in updates)
    assert not any("parametrizations" in key for key in torch.load(tmp_path / "encoder.pth"))
    pixels = torch.randn(2, 3, 16, 16)
    found = [diptych.load_encoder(name)(pixels) for name in (tmp_path, tmp_path / "encoder.pth")]
    assert (found[0] - found[1]).norm() < 1e-4 * found[0].norm()


@pytest.mark.parametrize("channels", [1, 2, 5])
def test_a_vit_with_other_channels_starts_with_the_features_that_it_gave_in_rgb(channels, vit):
    rgb = diptych.load_encoder(vit)
    mean, std = torch.rand(channels).tolist(), (torch.rand(channels) + 0.2).tolist()
    other = diptych.load_encoder(vit, channels=channels, mean=mean, std=std)
    pixels = torch.rand(2, channels, 16, 16) if channels > 3 else torch.rand(2, 1, 16, 16).expand(-1, channels, -1, -1)
    as_rgb = pixels[:, :3] if channels > 3 else pixels[:, :1].expand(-1, 3, -1, -1)

    def features(encoder, values):
        mean, std = (torch.tensor(numbers).view(-1, 1, 1) for numbers in (encoder.inputs.mean, encoder.inputs.std))
        return encoder((values - mean) / std)

    torch.testing.assert_close(features(other, pixels), features(rgb, as_rgb), atol=1e-4, rtol=1e-4)


def test_a_vit_finetunes_on_its_joined_layers_with_layer_decay_and_recomputed_activations(vit, images, tmp_path):
    flags = ("finetune", "--init_weight", vit, "--data_path", images, "--features", "layers", "--layer_decay", 0.5)
    flags += ("--train_blocks", 3, "--input_size", 24, "--max_steps", 3, "--precision", "fp64")
    run_main(*flags, "--exp_dir", tmp_path / "kept")
    run_main(*flags, "--exp_dir", tmp_path / "again", "--grad_checkpoint")
    assert_same_run(tmp_path / "kept", tmp_path / "again", 1e-10)
    groups = checkpoint(tmp_path / "kept")["optimizer"]["param_groups"]
    assert {0.25, 0.5, 1.0} <= {group["lr_scale"] for group in groups}


def test_a_student_learns_its_teachers_vectors_and_resumes_without_the_teacher(vit, images, tmp_path):
    teacher = shutil.copytree(vit, tmp_path / "teacher")
    flags = (*TINY, "--method", "distill", "--teacher", teacher, "--data_path", images, "--exp_dir", tmp_path / "run")
    run_main(
        *flags,
        "--model",
        "mini8",
        "--proj_dim",
        4,
        "--crop",
        1,
        1,
        "--flip_p",
        0,
        "--max_steps",
        80,
        "--stop_after_steps",
        2,
    )
    shutil.rmtree(teacher)
    run_main("--exp_dir", tmp_path / "run")
    errors = [row["squared_error"] for row in rows(tmp_path / "run")]
    assert sum(errors[-10:]) < 0.6 * sum(errors[:10])


def test_cached_targets_follow_their_images_when_files_are_added(vit, tmp_path):
    data = make_images(tmp_path / "data", classes=["b"])
    flags = (*TINY, "--method", "distill", "--teacher", vit, "--data_path", data, "--exp_dir", tmp_path / "run")
    run_main(*flags, "--max_steps", 4, "--stop_after_steps", 2)
    before = checkpoint(tmp_path / "run")["module"]["cached_targets"]
    make_images(data, 3, classes=["a"], seed=1)
    run_main(*flags)
    torch.testing.assert_close(checkpoint(tmp_path / "run")["module"]["cached_targets"][3:], before, atol=1e-3, rtol=0)
    assert json.loads((tmp_path / "run/report_data.json").read_text())["step"] == 4


def test_a_missing_teacher_is_refused_by_its_flag(images, tmp_path):
    flags = (*TINY, "--method", "distill", "--data_path", images, "--exp_dir", tmp_path / "run")
    assert "Give them as --teacher" in refused(*flags)
    assert "--teacher nowhere does not exist" in refused(*flags, "--teacher", "nowhere")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("method", ["moco", "spark", "distill"])
def test_other_kinds_of_method_change_only_the_last_third_too(method, teacher, images, tmp_path):
    flags = (*method_flags(method, teacher), "--init_weight", teacher, "--max_steps", 3, "--input_size", 32)
    run_main(*flags, "--bs", 8, "--data_path", images, "--exp_dir", tmp_path)
    changed = changed_keys(weights_of(teacher), weights_of(tmp_path))
    changed = {key for key in changed if not key.endswith("num_batches_tracked")}
    assert changed and all(key.startswith("layer3.") and "running_" not in key for key in changed)
