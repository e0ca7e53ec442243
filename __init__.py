"""Diptych: self-supervised image pretraining.

Each command is a function, and its flags are keywords:

    run = diptych.pretrain(exp_dir="runs/a", data_path="images", budget_minutes=10)
    found = diptych.embed(data_path="images", init_weight=run.path)
    encoder = diptych.load_encoder(run.path)
    answer = diptych.load_model("classifier.pth")("photo.png")

Bad input raises `UserError`. What this module exports is public; its submodules are not.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from diptych.api import (
        anomaly,
        auto,
        check,
        compare,
        detect,
        embed,
        export,
        finetune,
        knn,
        label,
        linear,
        load_encoder,
        load_model,
        pack,
        predict,
        pretrain,
        report,
        segment,
        select,
    )
    from diptych.configs.errors import UserError
    from diptych.engine.inference.encoder import Encoder as Encoder
    from diptych.engine.inference.model import Model as Model
    from diptych.engine.results import (
        AlarmScores,
        AnomalyAnswer,
        BestEncoder,
        BoxAnswer,
        ClassAnswer,
        ComparedWeights,
        Comparison,
        DataCheck,
        Embeddings,
        Export,
        Labelling,
        LabelsAnswer,
        MaskAnswer,
        NumberAnswer,
        PackedCopy,
        PredictedAlarms,
        PredictedBoxes,
        PredictedLabels,
        PredictedMasks,
        PredictedNumbers,
        Predictions,
        Run,
        Scores,
        Selection,
    )

__all__ = [
    "AlarmScores",
    "AnomalyAnswer",
    "BestEncoder",
    "BoxAnswer",
    "ClassAnswer",
    "ComparedWeights",
    "Comparison",
    "DataCheck",
    "Embeddings",
    "Export",
    "Labelling",
    "LabelsAnswer",
    "MaskAnswer",
    "NumberAnswer",
    "PackedCopy",
    "PredictedAlarms",
    "PredictedBoxes",
    "PredictedLabels",
    "PredictedMasks",
    "PredictedNumbers",
    "Predictions",
    "Run",
    "Scores",
    "Selection",
    "UserError",
    "anomaly",
    "auto",
    "check",
    "compare",
    "detect",
    "embed",
    "export",
    "finetune",
    "knn",
    "label",
    "linear",
    "load_encoder",
    "load_model",
    "pack",
    "predict",
    "pretrain",
    "report",
    "segment",
    "select",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    """A name is imported when it is first used, so the command line is ready for Ctrl-C before anything slow."""
    if name in ("Encoder", "Model"):  # they need torch, which is why they are not in __all__
        return getattr(importlib.import_module(f"diptych.engine.inference.{name.lower()}"), name)
    if name in __all__:  # the functions, and the results and the error that they import
        return getattr(importlib.import_module("diptych.api"), name)
    raise AttributeError(f"module 'diptych' has no attribute '{name}'")


def __dir__() -> list[str]:
    return [*__all__, *(name for name in globals() if name.startswith("__"))]
