"""The method that docs/methods.md gives as its example, exactly as it is printed there."""

import re
import textwrap

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import yaml
from torch import nn

from conftest import ROOT


def code_block(language):
    (block,) = re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs/methods.md").read_text(), re.DOTALL)
    return textwrap.dedent(block)


@pytest.mark.parametrize("view_count", [2, 3])
def test_each_view_picks_the_next_view_of_its_image(view_count):
    example = {"__name__": __name__}
    exec(code_block("python"), example)
    (flag,) = yaml.safe_load(code_block("yaml"))["flags"]
    head = {"proj_layers": 2, "proj_hidden": 16, "proj_dim": 6, "proj_norm": "none", "proj_ws": False}
    head["proj_out_bn"] = False
    torch.manual_seed(0)
    encoder = nn.Linear(5, 7)
    encoder.feature_width = 7
    method = example["Mine"](encoder, example["Mine"].settings_class(temperature=0.5, **head, **{flag: 3.0}))
    views = list(torch.randn(view_count, 8, 5))

    inputs = method.prepare(views, torch.zeros(8), np.random.default_rng(0))
    loss, metrics = method.loss(method.encode(inputs.tensors), inputs)

    unit = [F.normalize(method.project(view), dim=1) for view in views]
    terms = [F.cross_entropy(unit[i - 1] @ unit[i].detach().T / 0.5, torch.arange(8)) for i in range(view_count)]
    expected = 3.0 * sum(terms) / view_count  # batch_infonce's factor of twice the temperature is 1 here
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(*(torch.autograd.grad(value, encoder.weight) for value in (loss, expected)))
    assert metrics.keys() == {"pos_cos", "neg_cos"}
