"""What `engine/inference/tiles.py` does to a large image, as an ONNX loop around the graph of one tile.

torch cannot export a loop whose length follows from the image's size, so this part is written in ONNX's own text.
"""

from typing import Any

from diptych.configs.sections import Size
from diptych.data.views.with_masks import WHOLE_UP_TO
from diptych.engine.inference.tiles import TILE_STEP

# For one side: the `length` of a tile, the `starts` and the `count` of the tiles, and for each pixel the place that it
# `picks` among the tiles laid end to end. See `tile_side`.
_LAYOUT = """
    {s}_side = Gather(image_shape, {s}_axis)
    {s}_extent = Cast<to = 11>({s}_side)
    {s}_window = Constant<value = double {{{window}.0}}>()
    {s}_most = Mul({s}_window, whole_up_to)
    {s}_is_whole = LessOrEqual({s}_extent, {s}_most)
    {s}_span = Where({s}_is_whole, {s}_extent, {s}_window)
    {s}_length = Cast<to = 7>({s}_span)
    {s}_spare = Sub({s}_extent, {s}_span)
    {s}_longest_step = Mul({s}_span, tile_step)
    {s}_steps = Div({s}_spare, {s}_longest_step)
    {s}_gaps = Ceil({s}_steps)
    {s}_tiles = Add({s}_gaps, one_double)
    {s}_count = Cast<to = 7>({s}_tiles)
    {s}_some_gaps = Max({s}_gaps, one_double)
    {s}_step = Div({s}_spare, {s}_some_gaps)
    {s}_numbers = Range(zero_double, {s}_tiles, one_double)
    {s}_places = Mul({s}_numbers, {s}_step)
    {s}_rounded = Round({s}_places)
    {s}_starts = Cast<to = 7>({s}_rounded)
    {s}_earlier = Slice({s}_starts, first, last)
    {s}_later = Slice({s}_starts, second, end)
    {s}_pairs = Add({s}_earlier, {s}_later)
    {s}_twice_cuts = Add({s}_pairs, {s}_length)
    {s}_cuts = Div({s}_twice_cuts, two)
    {s}_all_cuts = Concat<axis = 0>(first, {s}_cuts)
    {s}_pixels = Range(zero, {s}_side, one)
    {s}_column = Unsqueeze({s}_pixels, second)
    {s}_is_past = GreaterOrEqual({s}_column, {s}_all_cuts)
    {s}_past = Cast<to = 7>({s}_is_past)
    {s}_passed = ReduceSum<keepdims = 0>({s}_past, second)
    {s}_tile = Sub({s}_passed, one)
    {s}_own_start = Gather({s}_starts, {s}_tile)
    {s}_inside = Sub({s}_pixels, {s}_own_start)
    {s}_before = Mul({s}_tile, {s}_length)
    {s}_picks = Add({s}_before, {s}_inside)
    {s}_count_1 = Unsqueeze({s}_count, first)
    {s}_length_1 = Unsqueeze({s}_length, first)
    {s}_all_1 = Mul({s}_count_1, {s}_length_1)
"""
_LOOP = """
<ir_version: 10, opset_import: ["" : {opset}]>
tiled ({element}[height, width, {channels}] image) => (float[tiles, {classes}, {rows}, {columns}] logits, int64[height, width] mask) {{
    zero = Constant<value = int64 {{0}}>()
    one = Constant<value = int64 {{1}}>()
    two = Constant<value = int64 {{2}}>()
    y_axis = Identity(zero)
    x_axis = Identity(one)
    first = Constant<value = int64[1] {{0}}>()
    second = Constant<value = int64[1] {{1}}>()
    last = Constant<value = int64[1] {{-1}}>()
    end = Constant<value = int64[1] {{2147483647}}>()
    zero_double = Constant<value = double {{0.0}}>()
    one_double = Constant<value = double {{1.0}}>()
    whole_up_to = Constant<value = double {{{whole_up_to}}}>()
    tile_step = Constant<value = double {{{tile_step}}}>()
    image_shape = Shape(image)
    {layouts}
    tile_count = Mul(y_count, x_count)
    tile_size = Concat<axis = 0>(y_length_1, x_length_1)
    each_logits, each_mask = Loop(tile_count, "") <body = tile (int64 number, bool going) => (bool still_going, found_logits, found_mask) {{
        still_going = Identity(going)
        tile_row = Div(number, x_count)
        tile_column = Mod(number, x_count)
        top = Gather(y_starts, tile_row)
        left = Gather(x_starts, tile_column)
        top_1 = Unsqueeze(top, first)
        left_1 = Unsqueeze(left, first)
        corner = Concat<axis = 0>(top_1, left_1)
        far_corner = Add(corner, tile_size)
        part = Slice(image, corner, far_corner)
        found_logits = Identity(part)
        found_mask = Identity(part)
    }}>
    logits = Squeeze(each_logits, second)
    grid_shape = Concat<axis = 0>(y_count_1, x_count_1, tile_size)
    grid = Reshape(each_mask, grid_shape)
    by_rows = Transpose<perm = [0, 2, 1, 3]>(grid)
    sheet_shape = Concat<axis = 0>(y_all_1, x_all_1)
    sheet = Reshape(by_rows, sheet_shape)
    kept_rows = Gather<axis = 0>(sheet, y_picks)
    mask = Gather<axis = 1>(kept_rows, x_picks)
}}
"""  # noqa: E501


def in_tiles(tile_model: Any, window: Size, size: Size, classes: int) -> Any:
    """`tile_model` maps an `image` to its `logits` and its `mask`. The result does that tile by tile."""
    import onnx_ir

    [given] = tile_model.graph.inputs
    text = _LOOP.format(
        opset=tile_model.opset_imports[""],
        element=given.dtype.name.lower(),
        channels=given.shape[2] if isinstance(given.shape[2], int) else "channels",
        classes=classes,
        rows=size[0],
        columns=size[1],
        whole_up_to=WHOLE_UP_TO,
        tile_step=TILE_STEP,
        layouts="".join(_LAYOUT.format(s=side, window=length) for side, length in zip("yx", window)),
    )
    model = onnx_ir.from_onnx_text(text)
    body = next(node for node in model.graph if node.op_type == "Loop").attributes["body"].as_graph()
    *_, cutting, giving_logits, giving_mask = body
    insert_model(model, body, tile_model, cutting, [giving_logits, giving_mask])
    return model


def insert_model(model: Any, body: Any, tile_model: Any, cutting: Any, givings: list[Any]) -> None:
    """The tile's nodes move into `body`, between the node that cuts its input and those that give its outputs. Its
    weights move to the outer graph."""
    import onnx_ir

    graph = tile_model.graph
    [given] = graph.inputs
    nodes, results, weights = list(graph), list(graph.outputs), list(graph.initializers.values())
    graph.outputs.clear()
    graph.initializers.clear()
    graph.remove(nodes)
    for value in [*weights, *(value for node in nodes for value in node.outputs)]:
        value.name = f"tile.{value.name}"
    for value in [value for node in nodes for value in node.outputs]:
        value.shape = None  # it names the sides of the whole image
    for node in nodes:
        node.name = f"tile.{node.name}"
    onnx_ir.convenience.replace_all_uses_with(given, cutting.outputs[0])
    body.insert_after(cutting, nodes)
    for giving, result in zip(givings, results):
        giving.replace_input_with(0, result)
        giving.outputs[0].type = result.type
    for value in weights:
        model.graph.register_initializer(value)
    model.opset_imports.update(tile_model.opset_imports)
    model.functions.update(tile_model.functions)
