"""Rules about machines, against stand-ins for what torch and the system report."""

import os
import threading

import pytest
import torch

import diptych
from conftest import ROOT
from diptych import dist
from diptych.configs.commands import COMMANDS
from diptych.configs.errors import UserError
from diptych.utils import hardware, memory

CUDA = torch.device("cuda", 0)
GB = 10**9


def test_a_gpu_that_torch_cannot_use_is_named_unless_it_was_hidden(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert hardware.unusable_gpu_warning(tmp_path) is None
    (tmp_path / "nvidia0").touch()
    assert "uses the CPU" in hardware.unusable_gpu_warning(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert hardware.unusable_gpu_warning(tmp_path) is None


def test_under_wsl2_the_drivers_program_tells_of_a_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    (tmp_path / "dxg").touch()
    assert hardware.unusable_gpu_warning(tmp_path) is None
    (tmp_path / "nvidia-smi").touch(0o755)
    assert "uses the CPU" in hardware.unusable_gpu_warning(tmp_path)


def test_a_command_that_does_not_train_also_says_that_a_gpu_lies_unused(images, monkeypatch, capsys):
    monkeypatch.setattr(hardware, "unusable_gpu_warning", lambda: "A GPU lies unused.")
    diptych.embed(data_path=images / "val", init_weight="pixels")
    assert capsys.readouterr().err.count("A GPU lies unused.") == 1


def test_a_gpu_older_than_torchs_kernels_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "sm_120", "compute_120"])
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Tesla V100")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    hardware.refuse_gpu_without_kernels(CUDA)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 0))
    with pytest.raises(UserError, match=r"no kernels for the Tesla V100.*CUDA 12\.6"):
        hardware.refuse_gpu_without_kernels(CUDA)


def test_a_rank_that_sees_only_its_own_gpu_takes_it_and_a_rank_without_one_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    monkeypatch.setenv("LOCAL_RANK", "0")
    assert dist._choose_device() == CUDA
    monkeypatch.setenv("LOCAL_RANK", "1")
    with pytest.raises(UserError, match="8 ranks were started on a node with 1 GPUs"):
        dist._choose_device()


@pytest.mark.parametrize("own_cores", [64, 32, 8])  # unbound, bound to a NUMA node, and bound to cores of its own
def test_numa_binding_leaves_each_rank_its_share_of_the_workers(own_cores, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "run")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    monkeypatch.setattr(hardware, "usable_cores", lambda process=0: 64 if process == os.getppid() else own_cores)
    monkeypatch.setattr(memory, "usable_bytes", lambda: 512 * GB)
    assert hardware.fit_workers(CUDA) == 7


@pytest.mark.parametrize(
    ("line", "folder", "name"),
    [("0::/job/step", "", "memory.max"), ("4:memory:/job/step", "memory", "memory.limit_in_bytes")],
)
def test_the_limit_of_a_job_above_this_process_counts(line, folder, name, tmp_path):
    assert memory.usable_bytes(tmp_path) > GB
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(f"{line}\n")
    (step := tmp_path / "sys/fs/cgroup" / folder / "job/step").mkdir(parents=True)
    (step / name).write_text("max\n")
    (step.parent / name).write_text(f"{GB}\n")
    assert memory.usable_bytes(tmp_path) == GB


def test_the_workers_of_64_cores_keep_within_a_small_jobs_memory(monkeypatch):
    monkeypatch.setattr(hardware, "usable_cores", lambda process=0: 64)
    batch_bytes = 256 * 2 * 224 * 224 * 3
    monkeypatch.setattr(memory, "usable_bytes", lambda: 512 * GB)
    assert hardware.fit_workers(CUDA, batch_bytes) == 63
    monkeypatch.setattr(memory, "usable_bytes", lambda: 16 * GB)
    assert GB < hardware.fit_workers(CUDA, batch_bytes) * 3 * batch_bytes < 4 * GB


@pytest.mark.parametrize("command", COMMANDS)
def test_out_of_memory_advises_only_flags_that_the_command_has(command):
    flags = COMMANDS[command].flags
    with pytest.raises(UserError, match="Out of memory") as caught, memory.explaining_out_of_memory(flags):
        raise RuntimeError("MPS backend out of memory (MPS allocated: 9.01 GB, other allocations: 60 MB)")
    assert {word[2:].rstrip(".") for word in str(caught.value).split() if word.startswith("--")} <= set(flags)


def tf32():
    return torch.backends.cudnn.conv.fp32_precision, torch.backends.cuda.matmul.fp32_precision


def test_tf32_is_off_in_a_command_and_in_a_models_call_and_is_put_back(images):
    before, seen = tf32(), set()
    assert before[0] == "tf32"
    model = diptych.load_model(ROOT / "tests/fixtures/d9fa6f7/linear.pth")
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: seen.add(tf32())):
        diptych.embed(data_path=images / "val", init_weight="pixels")
        model(next(images.glob("val/a/*")))
    assert seen == {("ieee", "ieee")} and tf32() == before and torch.backends.cudnn.allow_tf32


def test_tf32_stays_off_until_the_last_thread_is_done():
    entered, may_leave = threading.Event(), threading.Event()

    def other():
        with hardware.without_tf32:
            entered.set()
            may_leave.wait()

    with hardware.without_tf32:
        (thread := threading.Thread(target=other)).start()
        entered.wait()
    still = tf32()
    may_leave.set()
    thread.join()
    assert still == ("ieee", "ieee") and tf32()[0] == "tf32"
