"""A script that was written against the first release, run in a checkout that is not installed."""

import shutil
import subprocess
import sys

from conftest import ROOT, make_images

METHOD = """
from models.losses import batch_infonce, cosines
from models.methods.joint import JointEmbedding, in_order


class Mine(JointEmbedding):
    def loss(self, encodings, inputs):
        first, second = in_order("z", encodings, inputs).values()
        return batch_infonce(first, second.detach(), self.temperature), {**cosines(first, second)}
"""
SCRIPT = """
import torch

import dist
import main
from configs.errors import UserError
from configs.schema import Config
from data.loader import make_loader
from data.pixels import PixelFormat
from data.sources import open_data
from data.views import ViewMaker
from dist import BatchShuffleDDP, concat_all_gather, gather_for_metrics, gather_object
from engine.evaluation import Evaluator
from engine.train import Trainer
from engine.weights import apply_settings, initialize_weight, read_weights
from models.encoders import get_encoder
from models.heads import MLP
from models.losses import log_softmax_with_factors
from utils.checkpoint import read_checkpoint
from utils.meters import MetricLogger, SmoothedValue
from utils.scores import calculate_accuracy
from utils.tensorboard_log import TensorboardLogger

import diptych
import diptych.models.heads

assert dist is diptych.dist and MLP is diptych.models.heads.MLP and UserError is diptych.UserError
assert diptych.__file__ == main.__file__.replace("main.py", "__init__.py") and callable(Trainer.load_checkpoint)
dist.initialize()
assert gather_object(3) == [3] and calculate_accuracy(torch.eye(2), torch.tensor([0, 0])) == [50]

flags = "--config configs/cifar10_fast.yaml --method mine --model mini4 --small_views 2 --bs 8 --max_steps 2"
assert main.main([*flags.split(), "--data_path", "images", "--exp_dir", "run"]) == 0
state = read_checkpoint("run/checkpoint.pth")
assert (state["step"], state["arch"], state["args"]["method"]) == (2, "mini4", "mine")

weights = read_weights("run")
config = apply_settings(Config(precision="fp32"), weights)
method = torch.nn.ModuleDict({"encoder": get_encoder(config.model)})
initialize_weight(method, weights)
assert torch.equal(method.encoder.conv1.weight, state["module"]["encoder.conv1.weight"])

source, pixels = open_data(["images"]).all, PixelFormat(3, None)
loader = make_loader(source, pixels, ViewMaker.from_config(Config(), (8, 8)), batch_size=4, train=True)
assert [view.shape for view in next(iter(loader)).views] == [(4, 8, 8, 3)] * 2
evaluator = Evaluator(config, pixels)
assert evaluator.collect(method.encoder, evaluator.batches(source))["features"].shape == (24, 16)
"""


def test_bare_imports_recipe_paths_and_a_users_method_keep_working(tmp_path):
    ignored = shutil.ignore_patterns(".*", "runs", "build", "tests", "docs", "*.egg-info")
    checkout = shutil.copytree(ROOT, tmp_path / "any name", ignore=ignored)
    make_images(checkout / "images")
    (checkout / "models/methods/mine.py").write_text(METHOD)
    (checkout / "configs/mine.yaml").write_text("method: mine\n")
    registry = checkout / "models/methods/__init__.py"
    registry.write_text(registry.read_text().replace("METHODS = {", 'METHODS = {"mine": "Mine",'))
    (checkout / "script.py").write_text(SCRIPT)
    result = subprocess.run([sys.executable, "script.py"], cwd=checkout, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
