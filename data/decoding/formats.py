"""What counts as an image, and the rules that all decoders share."""

import re

import numpy as np

MAX_PIXELS = 500_000_000  # the largest cameras give 400 million
MAX_BANDS = 1024

# Suffix: kind. A run that was started under rules 1 left these out, by suffix and by content, and must go on doing so.
ADDED_IN_RULES_2 = {"heic": "HEIC", "heif": "HEIC", "hif": "HEIC", "dcm": "DICOM", "dicom": "DICOM"}
IMAGE_SUFFIXES = {"jpg", "jpeg", "jpe", "jfif", "png", "tif", "tiff", "webp", "bmp", "gif", "npy"}
IMAGE_SUFFIXES |= {"pnm", "pbm", "pgm", "ppm", "svs", "btf", *ADDED_IN_RULES_2}
FOREIGN_SUFFIXES = {
    suffix: kind
    for kind, suffixes in {
        "AVIF": "avif",
        "NIfTI": "nii",
        "JPEG 2000": "jp2 j2k jpx",
        "JPEG XL": "jxl",
        "camera raw": "cr2 cr3 nef arw dng orf raf rw2",
        "OpenEXR": "exr",
        "FITS": "fits fit",
        "Photoshop": "psd",
        "SVG": "svg",
        "TGA": "tga",
        "a microscope vendor's format": "czi nd2 lif mrxs ndpi",
    }.items()
    for suffix in suffixes.split()
}
SUPPORTED = ("JPEG", "PNG", "TIFF", "WebP", "BMP", "GIF", "PNM", "NPY", "DICOM", "HEIC")
_SIGNATURES = {
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG\r\n\x1a\n",
    # Its first 128 bytes may be a TIFF header. Old files lack them, and start with tags that name the standard.
    "DICOM": rb".{128}DICM|(?:[\x02\x08]\0.\0|\0\x08\0.).{4,230}1\.2\.840\.10008\.",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "WebP": rb"RIFF....WEBP",
    "BMP": rb"BM.{12}[\x0c-\x7c]\0\0\0",
    "GIF": rb"GIF8[79]a",
    "PNM": rb"P[1-6f]\s+[#\d]",
    "NPY": rb"\x93NUMPY",
    "HEIC": rb"....ftyp(?:hei|hev|mif1|msf1)",
    "AVIF": rb"....ftypavi",
    "JPEG 2000": rb"....jP  |\xff\x4f\xff\x51",
    "JPEG XL": rb"....JXL ",
}
_SIGNATURE = re.compile(b"|".join(b"(%s)" % pattern for pattern in _SIGNATURES.values()), re.DOTALL)
_KINDS = list(_SIGNATURES)
_CLUTTER = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "__pycache__", "lost+found"}
_CLUTTER |= {"dicomdir"}  # the table of contents of a DICOM disc


class Unreadable(Exception):
    """This image cannot be used. The message is the reason, without the file's name."""


def identify(head: bytes) -> str | None:
    match = _SIGNATURE.match(head)
    return _KINDS[(match.lastindex or 0) - 1] if match else None


def suffix_of(name: str) -> str:
    _, dot, suffix = name.lower().removesuffix(".gz").rpartition(".")
    return suffix if dot and "/" not in suffix else ""


def is_clutter(name: str) -> bool:
    """Whether a file or folder is something that an operating system or a notebook left behind."""
    return name.startswith(".") or name.lower() in _CLUTTER


def check_size(height: int, width: int, bands: int = 1) -> None:
    if min(height, width, bands) < 1:
        raise Unreadable("the image has no pixels")
    if bands > MAX_BANDS:
        raise Unreadable(f"{bands:,} bands are over the limit of {MAX_BANDS:,}")
    if height * width * max(bands, 4) > 4 * MAX_PIXELS:
        size = f"{width} x {height} pixels" + (f" in {bands} bands" if bands > 4 else "")
        raise Unreadable(f"too large: {size}, over the limit of {MAX_PIXELS // 10**6} megapixels")


def to_hwc(array: np.ndarray, bands_last: bool = False) -> np.ndarray:
    """Bands last, in one of the four types that decoders hand on. Unless known, the bands are the shorter end axis."""
    if array.ndim > 3:
        array = array.squeeze()
    if array.ndim < 3:
        array = np.atleast_2d(array)[..., None]
    elif not bands_last and array.shape[0] < array.shape[2] and array.shape[2] not in (3, 4):
        array = array.transpose(1, 2, 0)
    if array.dtype == bool:
        return np.ascontiguousarray(array) * np.uint8(255)
    native = array.dtype.newbyteorder("=")
    with np.errstate(all="ignore"):
        return np.ascontiguousarray(array, native if native in (np.uint8, np.uint16, np.int16) else np.float32)


def composite(colour_hwc: np.ndarray, alpha_hw1: np.ndarray, premultiplied: bool = False) -> np.ndarray:
    """8-bit images go on white. Deep ones go on zero: their white would stretch the range of 12-bit data."""
    full = 1.0 if colour_hwc.dtype.kind == "f" else np.iinfo(colour_hwc.dtype).max
    result_hwc = np.array(colour_hwc, order="C")
    clear_hw = alpha_hw1[..., 0] < full
    alpha_n1 = alpha_hw1[clear_hw].astype(np.float32) / full
    mixed_nc = result_hwc[clear_hw] * (1 if premultiplied else alpha_n1) + (1 - alpha_n1) * (255 if full == 255 else 0)
    result_hwc[clear_hw] = mixed_nc if full == 1 else np.minimum(np.rint(mixed_nc), full)
    return result_hwc


def upright(image_hwc: np.ndarray, orientation: int) -> np.ndarray:
    """Undo an EXIF or TIFF orientation, 1 to 8."""
    if orientation in (5, 6, 7, 8):
        image_hwc = image_hwc.transpose(1, 0, 2)
    if orientation in (2, 3, 6, 7):
        image_hwc = image_hwc[:, ::-1]
    if orientation in (3, 4, 7, 8):
        image_hwc = image_hwc[::-1]
    return np.ascontiguousarray(image_hwc)
