"""Diptych: self-supervised image pretraining.

Each command is a function, and its flags are keywords:

    run = diptych.pretrain(exp_dir="runs/a", data_path="images", budget_minutes=10)
    found = diptych.embed(data_path="images", init_weight=run.path)
    encoder = diptych.load_encoder(run.path)

Bad input raises `UserError`. What this module exports is public; its submodules are not.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from diptych.api import (
        auto,
        check,
        compare,
        embed,
        export,
        finetune,
        knn,
        linear,
        load_encoder,
        pack,
        predict,
        pretrain,
        report,
        segment,
        select,
    )
    from diptych.configs.errors import UserError
    from diptych.engine.inference.encoder import Encoder as Encoder
    from diptych.engine.results import (
        BestEncoder,
        ComparedWeights,
        Comparison,
        DataCheck,
        Embeddings,
        Export,
        PackedCopy,
        PredictedMasks,
        Predictions,
        Run,
        Scores,
        Selection,
    )

__all__ = [
    "BestEncoder", "ComparedWeights", "Comparison", "DataCheck", "Embeddings", "Export", "PackedCopy", "PredictedMasks",
    "Predictions", "Run", "Scores", "Selection", "UserError", "auto", "check", "compare", "embed", "export", "finetune",
    "knn", "linear", "load_encoder", "pack", "predict", "pretrain", "report", "segment", "select",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    """A name is imported when it is first used, so the command line is ready for Ctrl-C before anything slow."""
    if name == "Encoder":  # a torch module, which is why it is not in __all__
        return importlib.import_module("diptych.engine.inference.encoder").Encoder
    if name in __all__:  # the functions, and the results and the error that they import
        return getattr(importlib.import_module("diptych.api"), name)
    raise AttributeError(f"module 'diptych' has no attribute '{name}'")


def __dir__() -> list[str]:
    return [*__all__, *(name for name in globals() if name.startswith("__"))]
