"""Diptych: self-supervised image pretraining.

Each command is a function, and its flags are keywords:

    run = diptych.pretrain(exp_dir="runs/a", data_path="images", budget_minutes=10)
    found = diptych.embed(data_path="images", init_weight=run.path)
    encoder = diptych.load_encoder(run.path)

Bad input raises `UserError`. What this module exports is public; its submodules are not.
"""

from typing import TYPE_CHECKING, Any

from diptych.api import check, embed, export, finetune, knn, linear, load_encoder, pack, predict, pretrain, report
from diptych.configs.errors import UserError
from diptych.engine.results import DataCheck, Embeddings, Export, PackedCopy, Predictions, Run, Scores

if TYPE_CHECKING:
    from diptych.engine.evaluation.encoder import Encoder as Encoder

__all__ = [
    "DataCheck", "Embeddings", "Export", "PackedCopy", "Predictions", "Run", "Scores", "UserError", "check", "embed",
    "export", "finetune", "knn", "linear", "load_encoder", "pack", "predict", "pretrain", "report",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    """`Encoder` is a torch module, so it is imported only when it is asked for."""
    if name != "Encoder":
        raise AttributeError(f"module 'diptych' has no attribute '{name}'")
    from diptych.engine.evaluation.encoder import Encoder

    return Encoder
