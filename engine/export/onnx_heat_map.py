"""The end of the ONNX graph of a `HeatHead`: from the tiles' map to the score and the alarm."""

from typing import Any

from diptych.engine.inference.heads import HeatHead

OUTPUTS = (HeatHead.output, "heat_map", "score", "alarm")


def with_alarm(model: Any) -> None:
    """Changes a model from `in_tiles`, whose outputs are named and typed as a segmenter's, to give the OUTPUTS."""
    import onnx_ir

    graph = model.graph
    patch_scores, heat_map = graph.outputs
    threshold = onnx_ir.node("Constant", [], {"value_float": 1.0})
    highest = onnx_ir.node("ReduceMax", [heat_map], {"keepdims": 0})
    is_above = onnx_ir.node("Greater", [highest.outputs[0], threshold.outputs[0]])
    graph.extend([threshold, highest, is_above])
    score, alarm = highest.outputs[0], is_above.outputs[0]
    graph.outputs.extend([score, alarm])
    heat_map.dtype = score.dtype = onnx_ir.DataType.FLOAT
    alarm.dtype = onnx_ir.DataType.BOOL
    score.shape = alarm.shape = onnx_ir.Shape([])
    patch_scores.shape = onnx_ir.Shape(["tiles", 1, "rows", "columns"])
    for value, name in zip(graph.outputs, OUTPUTS):
        value.name = name
