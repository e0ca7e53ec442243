"""The function from an image file to a model's input, as the lines that `export` prints, and runs in its check."""

from diptych.engine.export.base import Model


def python_lines(model: Model, as_tensor: bool = False) -> str:
    """They define `preprocess(path)`, which gives a batch of one, and `classes`."""
    height, width = model.size
    body = [*_reading(model), "height, width = pixels.shape[:2]"]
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
    libraries = "numpy, PIL.Image, PIL.ImageOps" + ", tifffile" * _needs_tiff(model) + ", torch" * as_tensor
    lines = [f"import {libraries}", "def preprocess(path):", *(f"    {line}" for line in body)]
    return "\n".join(lines + [f"classes = {model.classes!r}"] * bool(model.classes))


def reading_lines(model: Model) -> str:
    """They define `read(path)`, which gives an image's bytes as they are, for a graph that prepares them itself."""
    if model.channels not in (1, 3):
        return "import tifffile\nread = tifffile.imread"
    return (
        "import numpy, PIL.Image, PIL.ImageOps\n"
        "def read(path):\n"
        "    image = PIL.ImageOps.exif_transpose(PIL.Image.open(path))\n"
        "    return numpy.asarray(image.convert('RGBA' if image.has_transparency_data else 'RGB'))"
    )


def _needs_tiff(model: Model) -> bool:
    return model.channels not in (1, 3) or model.pixel_range is not None


def _reading(model: Model) -> list[str]:
    """Lines that give `pixels`: (H, W, C), in 0-1."""
    lines = ["image = PIL.ImageOps.exif_transpose(PIL.Image.open(path))"]
    if not _needs_tiff(model):
        return [*lines, f"pixels = numpy.atleast_3d(image.convert({'RGB' if model.channels == 3 else 'L'!r})) / 255"]
    low, high = model.pixel_range or (0, 255)
    lines = [
        "is_tiff = str(path).lower().endswith(('.tif', '.tiff'))",
        "pixels = numpy.atleast_3d(tifffile.imread(path) if is_tiff else PIL.Image.open(path))",
        f"low, high = (0, 255) if pixels.dtype == 'uint8' else ({low!r}, {high!r})",
        "pixels = ((pixels.astype('float64') - low) / (high - low)).clip(0, 1)",
    ]
    to_grey = "pixels = pixels @ [[0.299], [0.587], [0.114]] if pixels.shape[2] == 3 else pixels"
    return lines + [to_grey] * (model.channels == 1)
