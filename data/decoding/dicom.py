"""DICOM, through pydicom: the first frame, in the modality's units, and with high values bright."""

import io
import warnings
from typing import Any

import numpy as np

from diptych.data.decoding.formats import MissingLibrary, Unreadable, as_pixels, check_size, stretch_to_8_bits
from diptych.data.decoding.jpeg import check_embedded
from diptych.data.decoding.readings import at_own_depth, interpreted, with_missing
from diptych.data.decoding.stacks import FIRST_FRAME

PACKAGES = "pydicom pyjpegls"
_NO_WINDOW = "DICOM's display window is not applied. --pixel_range sets one, in the rescaled units"


def decode_dicom(data: bytes) -> np.ndarray:
    try:
        import pydicom
    except ImportError:
        raise MissingLibrary("DICOM", PACKAGES) from None
    if not hasattr(pydicom, "pixels"):
        raise MissingLibrary("DICOM", "'pydicom>=3' pyjpegls")

    with warnings.catch_warnings(action="ignore"):
        dataset = pydicom.dcmread(io.BytesIO(data), force=True)  # old files have no preamble
        stored, photometric = _first_frame(dataset, len(data))
        if photometric == "PALETTE COLOR":
            image_hwc = _apply_palette(stored, dataset)
        elif stored.ndim == 2:
            image_hwc = _to_grey(stored, dataset)
        else:
            image_hwc = as_pixels(stored)
        if "WindowCenter" in dataset and at_own_depth(image_hwc).dtype != np.uint8:
            image_hwc = interpreted(image_hwc, _NO_WINDOW)
        return interpreted(image_hwc, FIRST_FRAME) if int(dataset.get("NumberOfFrames") or 1) > 1 else image_hwc


def _first_frame(dataset: Any, file_size: int) -> tuple[np.ndarray, str]:
    """The stored values, with YCbCr turned into RGB, and what they stand for."""
    from pydicom import uid
    from pydicom.encaps import get_frame
    from pydicom.pixels import as_pixel_options

    has_pixels = any(name in dataset for name in ("PixelData", "FloatPixelData", "DoubleFloatPixelData"))
    if not has_pixels or "Rows" not in dataset:
        raise Unreadable("a DICOM file without pixels: a report or a plan, or a file that is cut short")
    height, width = dataset.Rows, dataset.Columns
    check_size(height, width, dataset.SamplesPerPixel, sample_bytes=dataset.BitsAllocated // 8, file_size=file_size)
    if not dataset.file_meta.get("TransferSyntaxUID"):
        is_implicit, is_little_endian = dataset.original_encoding
        explicit = uid.ExplicitVRLittleEndian if is_little_endian else uid.ExplicitVRBigEndian
        dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if is_implicit else explicit
    syntax = dataset.file_meta.TransferSyntaxUID
    decoder = _find_decoder(syntax, dataset.get("BitsStored", 8))
    options = as_pixel_options(dataset)
    if syntax.is_encapsulated:
        layout: dict[str, Any] = {name: options.get(name) for name in ("number_of_frames", "extended_offsets")}
        check_embedded(get_frame(dataset.PixelData, 0, **layout), height, width)
    stored, properties = decoder.as_array(dataset, index=0, **options)
    return stored, properties["photometric_interpretation"]


def _find_decoder(syntax: Any, bits: int) -> Any:
    from pydicom import uid
    from pydicom.pixels import get_decoder
    from pydicom.pixels.decoders.base import Decoder

    # Of pydicom's plugins, the one for lossless and 12-bit JPEG is under the GPL, and the one for deep JPEG 2000
    # crashes the process on a damaged file. imagecodecs reads all three.
    is_rare_jpeg = syntax in (uid.JPEGLossless, uid.JPEGLosslessSV1) or (syntax == uid.JPEGExtended12Bit and bits > 8)
    if is_rare_jpeg or syntax in uid.JPEG2000TransferSyntaxes:
        decoder = Decoder(syntax)  # our own instance, so that pydicom's stay as they are
        decoder.add_plugin("imagecodecs", (__name__, "_decode_frame"))
        return decoder
    try:
        decoder = get_decoder(syntax)
    except NotImplementedError:
        raise Unreadable(f"DICOM stored as '{syntax.name}' is not supported; convert it to PNG or TIFF") from None
    if not decoder.is_available:
        raise MissingLibrary(f"DICOM stored as '{syntax.name}'", PACKAGES)
    return decoder


def is_available(syntax: str) -> bool:
    """With the next function, this module is a decoding plugin for pydicom."""
    return True


def _decode_frame(stream: bytes, runner: Any) -> bytes:
    import imagecodecs

    if stream.startswith(b"\xff\xd8"):
        space = "RGB" if runner.samples_per_pixel == 3 else None  # the same in and out: pydicom converts the colours
        frame = imagecodecs.jpeg8_decode(stream, colorspace=space, outcolorspace=space)
    else:
        frame = imagecodecs.jpeg2k_decode(stream)
        if runner.photometric_interpretation in ("YBR_ICT", "YBR_RCT"):  # part of the coding, and undone with it
            runner.set_option("photometric_interpretation", "RGB")
    runner.set_option("bits_allocated", 8 * frame.itemsize)
    runner.set_option("planar_configuration", 0)
    return frame.tobytes()


def _apply_palette(indexes_hw: np.ndarray, dataset: Any) -> np.ndarray:
    from pydicom.pixels import apply_color_lut

    colours_n3 = apply_color_lut(np.arange(2 ** (8 * min(indexes_hw.itemsize, 2))), dataset)[:, :3]
    return (colours_n3 >> (8 if colours_n3.max() > 255 else 0)).astype(np.uint8)[indexes_hw]


def _to_grey(stored_hw: np.ndarray, dataset: Any) -> np.ndarray:
    from pydicom.pixels import apply_modality_lut

    bits = dataset.get("BitsStored") or dataset.BitsAllocated
    padding_hw = _find_padding(stored_hw, dataset)
    if stored_hw.dtype == np.uint8 and bits < 8:
        stored_hw, bits = stretch_to_8_bits(stored_hw, bits), 8
    # The least and the greatest value that the file could hold.
    ends = {"u": [0, 2**bits - 1], "i": [-(2 ** (bits - 1)), 2 ** (bits - 1) - 1], "f": [0, 1]}[stored_hw.dtype.kind]
    values_hw, rescale = stored_hw, _find_rescale(dataset)
    if rescale is not None:
        values_hw = apply_modality_lut(stored_hw, rescale).astype(np.float32)
        ends = apply_modality_lut(np.array(ends), rescale).tolist()
    if dataset.PhotometricInterpretation == "MONOCHROME1":
        values_hw = sum(ends) - values_hw
    return with_missing(as_pixels(values_hw[..., None]), padding_hw[..., None])


def _find_padding(stored_hw: np.ndarray, dataset: Any) -> np.ndarray:
    """Where the image is filled out to a rectangle, as around the circle that a CT scanner sees."""
    kind = {"float32": "Float", "float64": "DoubleFloat"}.get(stored_hw.dtype.name, "")
    if (value := dataset.get(f"{kind}PixelPaddingValue")) is None:
        return np.zeros(stored_hw.shape, bool)
    limit = dataset.get(f"{kind}PixelPaddingRangeLimit")
    # The cast is for writers that store a signed value in an unsigned tag.
    ends = np.array([value, value if limit is None else limit]).astype(stored_hw.dtype)
    return (stored_hw >= ends.min()) & (stored_hw <= ends.max())


def _find_rescale(dataset: Any) -> Any:
    """The part of the file that maps stored values to units, or None. Files of many frames keep it in a group."""
    places = [dataset]
    for name in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"):
        for group in (dataset.get(name) or [])[:1]:
            places += group.get("PixelValueTransformationSequence") or []
    for place in reversed(places):
        slope, intercept = place.get("RescaleSlope"), place.get("RescaleIntercept")
        place.RescaleSlope, place.RescaleIntercept = slope or 1, intercept or 0  # either may be absent or empty
        if place.get("ModalityLUTSequence") or (place.RescaleSlope, place.RescaleIntercept) != (1, 0):
            return place
    return None
