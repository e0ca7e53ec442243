"""The function from an image file to a model's input, as the lines that `export` prints, and runs in its check."""

from diptych.engine.export.base import Exportable


def python_lines(model: Exportable, as_tensor: bool = False) -> str:
    """They define `read`, `preprocess(path)`, which gives a batch of one, and `classes`."""
    height, width = model.size
    body = [*_scaling(model), "height, width = pixels.shape[:2]"]
    size = f"({width}, {height})"
    if model.resize == "crop":
        body += [
            f"scale = {model.crop_share!r} * min(height / {height}, width / {width})",
            f"rows, columns = max(1, round({height} * scale)), max(1, round({width} * scale))",
            "pixels = pixels[(height - rows) // 2 :, (width - columns) // 2 :][:rows, :columns]",
        ]
    elif model.resize == "pad":
        size = "(columns, rows)"
        body += [
            f"scale = min({height} / height, {width} / width)",
            "rows, columns = max(1, round(height * scale)), max(1, round(width * scale))",
        ]
    body += [
        "bands = map(PIL.Image.fromarray, pixels.astype('float32').transpose(2, 0, 1))",
        f"pixels = numpy.dstack([band.resize({size}, PIL.Image.BILINEAR) for band in bands])",
    ]
    if model.resize == "pad":
        body.append(
            f"pixels = numpy.pad(pixels, [(n // 2, n - n // 2) for n in ({height} - rows, {width} - columns, 0)])"
        )
    batch = "pixels.transpose(2, 0, 1)[None].astype('float32')"
    body += [
        f"pixels = (pixels - {model.mean}) / {model.std}",
        f"return torch.from_numpy({batch})" if as_tensor else f"return {batch}",
    ]
    lines = [reading_lines(model), "import PIL.Image" + ", torch" * as_tensor, *_function("preprocess", body)]
    return "\n".join(lines + [f"classes = {model.classes!r}"] * bool(model.classes))


def reading_lines(model: Exportable) -> str:
    """They define `read(path)`, which gives an image as a graph with preprocessing takes it."""
    if model.pixel_range:
        return "\n".join(
            ["import imagecodecs, numpy, PIL.Image, PIL.ImageOps, tifffile", *_function("read", _deep(model))]
        )
    refusal = "raise ValueError(f'{path} has more than 8 bits, and this model was made for 8-bit images')"
    if model.channels not in (1, 3):
        body = [*_TIFF, "if pixels.dtype != 'uint8':", f"    {refusal}", "return pixels"]
        return "\n".join(["import numpy, tifffile", *_function("read", body)])
    body = [
        "image = PIL.Image.open(path)",
        "if image.mode in ('I', 'F') or ';16' in f'{image.mode} {image.tile}':",
        f"    {refusal}",
        "image = PIL.ImageOps.exif_transpose(image)",
        "return numpy.asarray(image.convert('RGBA' if image.has_transparency_data else 'RGB'))",
    ]
    return "\n".join(["import numpy, PIL.Image, PIL.ImageOps", *_function("read", body)])


_TIFF = [
    "with tifffile.TiffFile(path) as file:",
    "    pixels, axes, no_data = file.asarray(), file.series[0].axes, file.pages[0].tags.valueof('GDAL_NODATA')",
    "pixels = numpy.atleast_3d(numpy.moveaxis(pixels, 0, -1) if axes[1:] == 'YX' else pixels)",
]


def _deep(model: Exportable) -> list[str]:
    """The file's own values, with NaN for no data. Those of an 8-bit file are spread over the model's range."""
    low, high = model.range_ends
    lines = [
        f"low, high, no_data = numpy.array({low!r}), numpy.array({high!r}), None",
        "if str(path).lower().endswith(('.tif', '.tiff')):",
        *(f"    {line}" for line in _TIFF),
        "elif (pixels := numpy.atleast_3d(imagecodecs.imread(str(path)))).dtype == 'uint8':",
        "    pixels = numpy.asarray(PIL.ImageOps.exif_transpose(PIL.Image.open(path)).convert('RGB'))",
        "values = pixels.astype('float32')",
        "values[(values == numpy.float32(no_data or 'nan')) | (abs(values) >= 1e30)] = numpy.nan",
        "if pixels.dtype == 'uint8':",
        "    values = low + values / 255 * (high - low)",
    ]
    if min(top - bottom for bottom, top in zip(low, high)) >= 255:  # such a file has been scaled already
        lines += [
            "elif pixels.dtype.kind == 'f' and not ((values < 0) | (values > 1)).any():",
            "    values = low + values * (high - low)",
        ]
    return [*lines, "return values.astype('float32')"]


def _scaling(model: Exportable) -> list[str]:
    """Lines that give `pixels`: (H, W, C), in 0-1."""
    if model.pixel_range:
        low, high = model.range_ends
        lines = [f"pixels = numpy.nan_to_num((read(path) - {low!r}) / numpy.subtract({high!r}, {low!r})).clip(0, 1)"]
    else:
        lines = ["pixels = read(path) / 255"]
    if model.channels in (1, 3):
        lines += ["if pixels.shape[2] == 4:", "    pixels = pixels[..., :3] * pixels[..., 3:] + 1 - pixels[..., 3:]"]
    if model.channels == 1:
        lines += ["if pixels.shape[2] == 3:", "    pixels = pixels @ [[0.299], [0.587], [0.114]]"]
    return lines


def _function(name: str, body: list[str]) -> list[str]:
    return [f"def {name}(path):", *(f"    {line}" for line in body)]
