"""What `engine/inference/boxes.py` does around the network, in ONNX's own text: tiles, and the final boxes."""

from typing import Any

from diptych.configs.sections import Size
from diptych.data.views.with_masks import WHOLE_UP_TO
from diptych.engine.export.onnx_tiles import insert_model
from diptych.engine.inference.boxes import SAME_OBJECT, BoxHead

_CONSTANTS = """
    at_0 = Constant<value = int64[1] {{0}}>()
    at_2 = Constant<value = int64[1] {{2}}>()
    at_4 = Constant<value = int64[1] {{4}}>()
    end = Constant<value = int64[1] {{2147483647}}>()
    zero = Constant<value = int64 {{0}}>()
    one = Constant<value = int64 {{1}}>()
    nought = Constant<value = float {{0.0}}>()
    same_object = Constant<value = float[1] {{{same_object:.8f}}}>()
    min_confidence = Constant<value = float[1] {{{min_confidence:.8f}}}>()
"""
# From `corners` (images, cells, 4) and `scores` (images, cells, classes). The most confident box comes first.
_SUPPRESSION = """
    by_class = Transpose<perm = [0, 2, 1]>(scores)
    unsorted = NonMaxSuppression(corners, by_class, end, same_object, min_confidence)
    unsorted_confidences = GatherND(by_class, unsorted)
    box_count = Shape(unsorted_confidences)
    confidences, order = TopK(unsorted_confidences, box_count)
    kept = Gather(unsorted, order)
    labels = Gather<axis = 1>(kept, one)
    image_and_cell = Constant<value = int64[2] {{0, 2}}>()
    kept_cells = Gather<axis = 1>(kept, image_and_cell)
    boxes = GatherND(corners, kept_cells)
"""
_OUTPUTS = "float[found, 4] boxes, int64[found] labels, float[found] confidences"
_FOR_A_BATCH = """
<ir_version: 10, opset_import: ["" : {opset}]>
detector (float[batch, {channels}, {size[0]}, {size[1]}] images) => ({outputs}, int64[found] image_numbers, float[batch, cell_count, {width}] cells) {{
    part = Identity(images)
    cells = Identity(part)
    {constants}
    unclipped = Slice(cells, at_0, at_4, at_2)
    limits = Constant<value = float[4] {{{size[1]}.0, {size[0]}.0, {size[1]}.0, {size[0]}.0}}>()
    positive = Max(unclipped, nought)
    corners = Min(positive, limits)
    scores = Slice(cells, at_4, end, at_2)
    {suppression}
    image_numbers = Gather<axis = 1>(kept, zero)
}}
"""  # noqa: E501
# Pairs are x and y. The layout is that of `Framing.tiles`, and what follows the loop is `BoxHead._in_the_image`.
_FOR_AN_IMAGE = """
<ir_version: 10, opset_import: ["" : {opset}]>
detector ({element}[height, width, {channels}] image) => ({outputs}, float[tiles, cell_count, {width}] cells) {{
    {constants}
    at_1 = Constant<value = int64[1] {{1}}>()
    swap = Constant<value = int64[2] {{1, 0}}>()
    size = Constant<value = double[2] {{{size[1]}.0, {size[0]}.0}}>()
    window = Constant<value = int64[2] {{{window[1]}, {window[0]}}}>()
    most_whole = Constant<value = double[2] {{{most_whole[1]!r}, {most_whole[0]!r}}}>()
    longest_steps = Constant<value = double[2] {{{steps[1]!r}, {steps[0]!r}}}>()
    has_overview = Constant<value = int64 {{{has_overview}}}>()
    image_shape = Shape(image)
    sides = Gather(image_shape, swap)
    extent = Cast<to = 11>(sides)
    is_long = Greater(extent, most_whole)
    long_sides = Cast<to = 7>(is_long)
    tiled = ReduceMax<keepdims = 0>(long_sides)
    is_tiled = Cast<to = 9>(tiled)
    tile_lengths = Min(sides, window)
    lengths = Where(is_tiled, tile_lengths, sides)
    spare = Sub(sides, lengths)
    spare_extent = Cast<to = 11>(spare)
    least_gaps = Div(spare_extent, longest_steps)
    whole_gaps = Ceil(least_gaps)
    gaps = Cast<to = 7>(whole_gaps)
    some_gaps = Max(gaps, one)
    counts = Add(gaps, one)
    in_a_row = Slice(counts, at_0, at_1)
    in_the_grid = ReduceProd<keepdims = 0>(counts)
    overviews = Mul(tiled, has_overview)
    tile_count = Add(in_the_grid, overviews)
    each_cells, each_near, each_far, each_overview = Loop(tile_count, "") <body = tile (int64 number, bool going) => (bool still_going, found_cells, int64[2] near_corner, int64[2] far_corner, bool[1] is_overview) {{
        still_going = Identity(going)
        number_1 = Unsqueeze(number, at_0)
        is_overview = Equal(number_1, in_the_grid)
        column = Mod(number_1, in_a_row)
        row = Div(number_1, in_a_row)
        place = Concat<axis = 0>(column, row)
        spread = Mul(place, spare)
        start = Div(spread, some_gaps)
        stop = Add(start, lengths)
        near_corner = Where(is_overview, zero, start)
        far_corner = Where(is_overview, sides, stop)
        part = Slice(image, near_corner, far_corner, swap)
        found_cells = Identity(part)
    }}>
    cells = Squeeze(each_cells, at_1)

    near_pixels = Unsqueeze(each_near, at_1)
    far_pixels = Unsqueeze(each_far, at_1)
    near = Cast<to = 11>(near_pixels)
    far = Cast<to = 11>(far_pixels)
    shown = Sub(far, near)
    scales = Div(size, shown)
    scale = ReduceMin(scales, at_2)
    scaled = Mul(shown, scale)
    rounded = Round(scaled)
    one_pixel = Constant<value = double {{1.0}}>()
    filled = Max(rounded, one_pixel)
    margins = Sub(size, filled)
    half = Constant<value = double {{0.5}}>()
    half_margins = Mul(margins, half)
    margin = Floor(half_margins)
    stretch = Div(shown, filled)
    {points}
    rim = Constant<value = double {{{rim!r}}}>()
    reach = Constant<value = double {{{reach!r}}}>()
    near_rim = Add(near, rim)
    far_rim = Sub(far, rim)
    in_near_rim = Less(starts, near_rim)
    in_far_rim = Greater(ends, far_rim)
    near_is_cut = Greater(near_pixels, zero)
    far_is_cut = Less(far_pixels, sides)
    start_is_cut = And(in_near_rim, near_is_cut)
    end_is_cut = And(in_far_rim, far_is_cut)
    is_cut = Or(start_is_cut, end_is_cut)
    is_flat = LessOrEqual(ends, starts)
    is_faulty = Or(is_cut, is_flat)
    box_sides = Sub(ends, starts)
    longer_side = ReduceMax(box_sides, at_2)
    is_short = LessOrEqual(longer_side, reach)
    in_overview = Unsqueeze(each_overview, at_1)
    is_left_to_tiles = And(is_short, in_overview)
    is_dropped_by_side = Or(is_faulty, is_left_to_tiles)
    drops_by_side = Cast<to = 1>(is_dropped_by_side)
    drops = ReduceMax(drops_by_side, at_2)
    is_dropped = Greater(drops, nought)
    all_scores = Slice(cells, at_4, end, at_2)
    tile_scores = Where(is_dropped, nought, all_scores)
    exact_corners = Concat<axis = 2>(starts, ends)
    tile_corners = Cast<to = 1>(exact_corners)
    corners_shape = Constant<value = int64[3] {{1, -1, 4}}>()
    scores_shape = Constant<value = int64[3] {{1, -1, {classes}}}>()
    corners = Reshape(tile_corners, corners_shape)
    scores = Reshape(tile_scores, scores_shape)
    {suppression}
}}
"""  # noqa: E501
_POINTS = """
    {name}_given = Slice(cells, {first}, {last}, at_2)
    {name}_in_input = Cast<to = 11>({name}_given)
    {name}_in_filled = Sub({name}_in_input, margin)
    {name}_in_tile = Mul({name}_in_filled, stretch)
    {name}_in_image = Add({name}_in_tile, near)
    {name}_from_near = Max({name}_in_image, near)
    {name} = Min({name}_from_near, far)
"""


def output_names(with_preprocessing: bool) -> list[str]:
    """`cells` is the network's own output, for whoever wants another threshold."""
    return ["boxes", "labels", "confidences", *["image_numbers"] * (not with_preprocessing), "cells"]


def with_final_boxes(network_model: Any, head: BoxHead, size: Size, with_preprocessing: bool) -> Any:
    """`network_model` gives the `cells` of one `image`, or of a batch of normalised `images`."""
    import onnx_ir

    [given], framing = network_model.graph.inputs, head.framing
    channels = given.shape[2 if with_preprocessing else 1]
    text = (_FOR_AN_IMAGE if with_preprocessing else _FOR_A_BATCH).format(
        opset=network_model.opset_imports[""],
        element=given.dtype.name.lower(),
        channels=channels if isinstance(channels, int) else "channels",
        size=size,
        classes=len(head.classes),
        width=4 + len(head.classes),
        outputs=_OUTPUTS,
        constants=_CONSTANTS.format(same_object=SAME_OBJECT, min_confidence=head.min_confidence),
        suppression=_SUPPRESSION.format(),
        points=_POINTS.format(name="starts", first="at_0", last="at_2")
        + _POINTS.format(name="ends", first="at_2", last="at_4"),
        window=framing.window,
        most_whole=[float(WHOLE_UP_TO * side) for side in framing.window],
        steps=[float(side - framing.overlap) for side in framing.window],
        has_overview=int(framing.has_overview),
        rim=float(framing.rim),
        reach=float(framing.reach),
    )
    model = onnx_ir.from_onnx_text(text)
    if with_preprocessing:
        graph = next(node for node in model.graph if node.op_type == "Loop").attributes["body"].as_graph()
        *_, cutting, giving = graph
    else:
        graph = model.graph
        cutting, giving, *_ = graph
    insert_model(model, graph, network_model, cutting, [giving])
    return model
