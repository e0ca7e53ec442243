"""What counts as an image, and the rules that all decoders share."""

import re

import cv2
import numpy as np
from PIL import Image

MAX_PIXELS = 500_000_000  # the largest cameras give 400 million
MAX_BANDS = 1024
MAX_BYTES = 8 * 10**9  # of one file's samples, once decoded
TRUSTED_BYTES = 120_000_000  # any file is believed up to this decoded size
MAX_EXPANSION = 6000  # beyond it, of the file's own size; even a blank 8-bit PNG stays under this

IMAGE_SUFFIXES = {"jpg", "jpeg", "jpe", "jfif", "png", "tif", "tiff", "webp", "bmp", "gif", "npy"}
IMAGE_SUFFIXES |= {"pnm", "pbm", "pgm", "ppm", "svs", "btf", "heic", "heif", "hif", "dcm", "dicom"}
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


class MissingLibrary(Unreadable):
    def __init__(self, what: str, packages: str) -> None:
        super().__init__(f"{what} needs a library that is not installed; run `pip install {packages}`")


def is_out_of_memory(error: BaseException) -> bool:
    """OpenCV reports it as an error of its own type, in one of two wordings."""
    is_opencv = isinstance(error, cv2.error) and ("Insufficient memory" in str(error) or "bad_alloc" in str(error))
    return is_opencv or isinstance(error, MemoryError)


def as_unreadable(error: Exception, kind: str) -> Unreadable:
    """On a damaged file, the libraries raise nearly every type there is."""
    if isinstance(error, Unreadable):
        return error
    if is_out_of_memory(error):
        return Unreadable(f"not enough memory to decode this {kind}")
    if isinstance(error, Image.DecompressionBombError):
        return Unreadable(f"too large: over the limit of {2 * (Image.MAX_IMAGE_PIXELS or 0) // 10**6} megapixels")
    detail = "bad header" if isinstance(error, Image.UnidentifiedImageError) else " ".join(str(error).split())
    return Unreadable(f"damaged {kind}: {detail[:120] or type(error).__name__}")


def identify(head: bytes) -> str | None:
    match = _SIGNATURE.match(head)
    return _KINDS[(match.lastindex or 0) - 1] if match else None


def suffix_of(name: str) -> str:
    _, dot, suffix = name.lower().removesuffix(".gz").rpartition(".")
    return suffix if dot and "/" not in suffix else ""


def is_clutter(name: str) -> bool:
    """Whether a file or folder is something that an operating system or a notebook left behind."""
    return name.startswith(".") or name.lower() in _CLUTTER


def check_size(height: int, width: int, bands: int = 1, *, sample_bytes: int = 1, file_size: int | None = None) -> None:
    """Refuse an image from the size that its header declares, before any memory is taken for it."""
    if min(height, width, bands) < 1:
        raise Unreadable("the image has no pixels")
    if bands > MAX_BANDS:
        raise Unreadable(f"{bands:,} bands are over the limit of {MAX_BANDS:,}")
    decoded = height * width * max(3, bands * sample_bytes)  # grey becomes three channels
    if decoded <= TRUSTED_BYTES:
        return
    size = f"{width} x {height} pixels" + (f" in {bands} bands" if bands > 4 else "")
    if height * width * max(bands, 4) > 4 * MAX_PIXELS:
        raise Unreadable(f"too large: {size}, over the limit of {MAX_PIXELS // 10**6} megapixels")
    check_bytes(decoded, file_size, size)


def check_bytes(decoded: int, file_size: int | None, what: str) -> None:
    if file_size is not None and decoded > max(TRUSTED_BYTES, MAX_EXPANSION * file_size):
        raise Unreadable(f"damaged or blank: a file of only {file_size:,} bytes declares {what}")
    if decoded > MAX_BYTES:
        raise Unreadable(f"too large: {what}, over the limit of {MAX_BYTES // 10**9} GB")


def as_pixels(array: np.ndarray) -> np.ndarray:
    """Contiguous, and in one of the four types that decoders hand on."""
    if array.dtype == bool:
        return np.ascontiguousarray(array) * np.uint8(255)
    native = array.dtype.newbyteorder("=")
    with np.errstate(all="ignore"):
        return np.ascontiguousarray(array, native if native in (np.uint8, np.uint16, np.int16) else np.float32)


def stretch_to_8_bits(values: np.ndarray, bits: int) -> np.ndarray:
    """Values of fewer than 8 bits, spread over 0 to 255."""
    return np.rint(np.arange(256) * 255 / (2**bits - 1)).clip(0, 255).astype(np.uint8)[values]


def upright(image_hwc: np.ndarray, orientation: int) -> np.ndarray:
    """Undo an EXIF or TIFF orientation, 1 to 8."""
    if orientation in (5, 6, 7, 8):
        image_hwc = image_hwc.transpose(1, 0, 2)
    if orientation in (2, 3, 6, 7):
        image_hwc = image_hwc[:, ::-1]
    if orientation in (3, 4, 7, 8):
        image_hwc = image_hwc[::-1]
    return np.ascontiguousarray(image_hwc)
