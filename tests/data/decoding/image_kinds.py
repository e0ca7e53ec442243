"""A small file of each kind, with the pixels that it must give. The tests and the fuzzer share them."""

import imagecodecs
import numpy as np
from image_files import (
    BANDS,
    DEEP,
    FLOAT,
    GREY,
    LEFT,
    RGB,
    SIGNED,
    X,
    Y,
    dicom,
    exif,
    heic,
    npy,
    ome_part,
    opencv,
    packed,
    pages,
    palette,
    palette_with_alpha,
    pillow,
    raw_tiff,
    subsampled,
    tiff,
)
from PIL import Image
from pydicom import uid

RGBA = np.dstack([RGB, LEFT * np.uint8(255)])
NIR = (40 + X * 3 + Y * 2)[..., None].astype(np.uint8)
RGBN, DEEP_GREY = np.dstack([RGB, NIR]), DEEP[..., :1].copy()
MASKED = np.dstack([DEEP, LEFT * np.uint16(255)])
INK = np.dstack([RGB, NIR]).astype(np.float32) / 255
PAPER = (1 - INK[..., :3]) * (1 - INK[..., 3:])
TINTED = np.rint(GREY + np.array([28.04, -14.28, 0])).clip(0, 255).astype(np.uint8)  # what subsampled() stands for
PALE = RGB // 2 + 100  # Lab in 8 bits is coarse for strong colours
LAB = np.frombuffer(Image.fromarray(PALE).convert("LAB").tobytes(), np.uint8).reshape(RGB.shape)
TWO_COLOURS = np.where(Y[..., None] < 12, [0, 0, 250], [200, 10, 10]).astype(np.uint8)
WIDE = (X * 400_037 + Y * 9_001)[..., None].astype("<u4")
STACK = BANDS.transpose(2, 0, 1)
PALETTE_TAGS = {
    f"{colour}PaletteColorLookupTable{part}": value
    for colour, ends in zip(("Red", "Green", "Blue"), ([200, 0], [10, 0], [10, 250]))
    for part, value in (("Descriptor", [2, 0, 16]), ("Data", (np.array(ends, "<u2") * 257).tobytes()))
}
# name: (the file, its pixels, the error that lossy coding may make)
KINDS = {
    "jpeg": (pillow(RGB, "JPEG", quality=98, subsampling=0), RGB, 4),
    "progressive jpeg": (pillow(RGB, "JPEG", quality=98, subsampling=0, progressive=True), RGB, 4),
    "grey jpeg": (pillow(GREY, "JPEG", quality=98), GREY, 2),
    "cmyk jpeg": (pillow(RGB, "JPEG", "CMYK", quality=98), RGB, 4),
    "malformed exif": (pillow(RGB, "JPEG", quality=98, subsampling=0, exif=b"Exif\0\0II*\0\xff\xff\xff\x7f"), RGB, 4),
    "12-bit jpeg": (imagecodecs.jpeg8_encode(DEEP_GREY, 98), DEEP_GREY, 4),
    "turned jpeg": (pillow(RGB[::-1, ::-1], "JPEG", quality=98, subsampling=0, exif=exif(3)), RGB, 4),
    "turned png": (pillow(RGBA[::-1, ::-1], "PNG", exif=exif(3)), np.where(LEFT, RGB, 255), 0),
    "animated png": (pillow(RGB, "PNG", save_all=True, append_images=[Image.new("RGB", (32, 24))]), RGB, 0),
    "png": (pillow(RGB, "PNG"), RGB, 0),
    "1-bit png": (pillow(LEFT, "PNG"), LEFT * np.uint8(255), 0),
    "16-bit grey png": (pillow(DEEP[..., :1], "PNG"), DEEP[..., :1], 0),
    "16-bit colour png": (opencv(DEEP, ".png"), DEEP, 0),
    "alpha png": (pillow(RGBA, "PNG"), np.where(LEFT, RGB, 255), 0),
    "grey alpha png": (pillow(RGBA[..., [0, 3]], "PNG"), np.where(LEFT, GREY, 255), 0),
    "palette png": (palette(kind="PNG"), np.where(LEFT, [0, 0, 250], [200, 10, 10]).astype(np.uint8), 0),
    "clear palette png": (palette(kind="PNG", transparency=0), np.where(LEFT, [0, 0, 250], 255).astype(np.uint8), 0),
    "clear gif": (palette(kind="GIF", transparency=0), np.where(LEFT, [0, 0, 250], 255).astype(np.uint8), 0),
    "webp": (pillow(RGB, "WEBP", lossless=True), RGB, 0),
    "alpha webp": (pillow(RGBA, "WEBP", lossless=True, exact=True), np.where(LEFT, RGB, 255), 0),
    "bmp": (pillow(RGB, "BMP"), RGB, 0),
    "ppm": (pillow(RGB, "PPM"), RGB, 0),
    "16-bit ppm": (opencv(DEEP, ".ppm"), DEEP, 0),
    "16-bit pgm": (opencv(DEEP[..., :1], ".pgm"), DEEP[..., :1], 0),
    "lzw tiff": (pillow(RGB, "TIFF", compression="tiff_lzw"), RGB, 0),
    "padded tiff": (pillow(RGB, "TIFF", "RGBX"), RGB, 0),
    "cmyk tiff": (pillow(RGB, "TIFF", "CMYK"), RGB, 0),
    "alpha tiff": (pillow(RGBA, "TIFF"), np.where(LEFT, RGB, 255), 0),
    "white-is-zero tiff": (tiff(GREY, photometric="miniswhite"), 255 - GREY, 0),
    "big-endian tiff": (tiff(DEEP, byteorder=">"), DEEP, 0),
    "signed tiff": (tiff(SIGNED), SIGNED, 0),
    "float tiff": (tiff(FLOAT, compression="zlib"), FLOAT, 0),
    "13-band tiff": (tiff(BANDS, photometric="minisblack", planarconfig="contig", tile=(16, 16)), BANDS, 0),
    "planar tiff": (tiff(BANDS.transpose(2, 0, 1), photometric="minisblack", planarconfig="separate"), BANDS, 0),
    "npy": (npy(RGB), RGB, 0),
    "bands-first npy": (npy(BANDS.transpose(2, 0, 1)), BANDS, 0),
    "double npy": (npy(FLOAT[..., 0].astype(float)), FLOAT, 0),
    "premultiplied tiff": (
        tiff(np.dstack([RGB // 2, np.full_like(GREY, 128)]), extrasamples=["assocalpha"]),
        RGB // 2 + 127,
        0,
    ),
    "faded tiff": (
        pillow(np.dstack([0 * RGB, np.minimum(X * 9, 255).astype(np.uint8)]), "TIFF"),
        np.repeat(255 - np.minimum(X * 9, 255).astype(np.uint8)[..., None], 3, 2),
        0,
    ),
    "painted tiff": (tiff(np.dstack([0 * RGB, NIR]), software="GIMP 2.10"), np.repeat(255 - NIR, 3, 2), 0),
    "palette tiff": (palette(kind="TIFF"), np.where(LEFT, [0, 0, 250], [200, 10, 10]).astype(np.uint8), 0),
    "clear palette tiff": (palette_with_alpha(), np.where(LEFT, TWO_COLOURS, 255), 0),
    **{
        f"{bits}-bit tiff": (
            raw_tiff(packed(GREY >> 8 - bits, bits), bits, 1),
            np.rint((GREY >> 8 - bits) * (255 / (2**bits - 1))).astype(np.uint8),
            0,
        )
        for bits in range(1, 8)
    },
    **{
        f"{bits}-bit tiff": (raw_tiff(packed(DEEP_GREY // 4, bits), bits, 1), DEEP_GREY // 4, 0)
        for bits in (10, 12, 14)
    },
    "24-bit tiff": (raw_tiff(packed(WIDE, 24), 24, 1), WIDE.astype(np.float32), 0),
    "little-endian 24-bit tiff": (raw_tiff(WIDE.view(np.uint8)[..., :3].tobytes(), 24, 1), WIDE.astype(np.float32), 0),
    "6-bit colour tiff": (raw_tiff(packed(RGB >> 2, 6), 6, 2, 3), RGB, 3),
    "6-bit white-is-zero tiff": (raw_tiff(packed(GREY >> 2, 6), 6, 0), 255 - GREY, 3),
    "float white-is-zero tiff": (tiff(INK[..., 0], photometric="miniswhite"), 1 - INK[..., :1], 0),
    "clear white-is-zero tiff": (
        tiff(RGBA[..., [0, 3]], photometric="miniswhite", extrasamples=["unassalpha"]),
        np.where(LEFT, 255 - GREY, 255),
        0,
    ),
    "tiff without a colour space": (raw_tiff(GREY.tobytes(), 8, None), GREY, 0),
    "tiff with an overstated strip": (raw_tiff(GREY.tobytes(), 8, 1, t279=[60000]), GREY, 0),
    "float cmyk tiff": (tiff(INK, photometric="separated"), PAPER, 1e-6),
    "16-bit cmyk tiff": (tiff(RGBN * np.uint16(257), photometric="separated"), (PAPER * 65535).astype(np.uint16), 1),
    "clear cmyk tiff": (
        tiff(np.dstack([RGBN, RGBA[..., 3]]), photometric="separated", extrasamples=["unassalpha"]),
        np.where(LEFT, PAPER * 255, 255).astype(np.uint8),
        1,
    ),
    "masked 16-bit tiff": (tiff(MASKED, photometric="rgb"), DEEP * LEFT, 0),
    "masked float tiff": (tiff(np.dstack([PAPER, LEFT]), photometric="rgb"), PAPER * LEFT, 0),
    "masked 13-band tiff": (
        tiff(np.dstack([BANDS, LEFT * np.uint16(65535)]), photometric="minisblack", extrasamples=[0] * 12 + [2]),
        BANDS * LEFT,
        0,
    ),
    "near-infrared tiff": (tiff(RGBN, photometric="rgb"), RGBN, 0),
    **{f"ycbcr {x}x{y} tiff": (subsampled(x, y), TINTED, 1) for x, y in ((1, 1), (2, 1), (2, 2), (4, 2))},
    "16-bit ycbcr tiff": (
        tiff(np.dstack([DEEP_GREY, np.full((24, 32, 2), 2**15, np.uint16)]), photometric="ycbcr", subsampling=(1, 1)),
        np.repeat(DEEP_GREY, 3, 2),
        0,
    ),
    "jpeg tiff": (tiff(RGB, compression="jpeg", compressionargs={"level": 98}, subsampling=(1, 1)), RGB, 4),
    "jpeg 2000 tiff": (tiff(RGB, compression="jpeg2000"), RGB, 0),
    "lab tiff": (tiff(LAB, photometric="cielab"), PALE, 5),
    "16-bit lab tiff": (tiff(LAB.astype(np.uint16) << 8, photometric="cielab"), PALE, 5),
    "icc lab tiff": (tiff(LAB ^ np.uint8([0, 128, 128]), photometric="icclab"), PALE, 5),
    "no-data tiff": (
        tiff(DEEP_GREY, extratags=[(42113, "s", 0, "5")]),
        np.where(DEEP_GREY == 5, np.float32("nan"), DEEP_GREY),
        0,
    ),
    "ome tiff": (tiff(STACK, ome=True, metadata={"axes": "CYX"}), BANDS, 0),
    "part of an ome tiff": (ome_part(1), DEEP[..., 1:2], 0),
    "hyperstack tiff": (tiff(np.stack([STACK, STACK // 2]), imagej=True, metadata={"axes": "ZCYX"}), BANDS, 0),
    "depth stack tiff": (tiff(STACK, imagej=True, metadata={"axes": "ZYX"}), BANDS[..., :1], 0),
    "unnamed stack tiff": (tiff(STACK), BANDS, 0),
    "unnamed bands-last tiff": (tiff(BANDS), BANDS, 0),
    "channels as pages tiff": (pages(STACK[:5], metadata=None), BANDS[..., :5], 0),
    "channels as arrays tiff": (pages(STACK[:2]), BANDS[..., :2], 0),
    "colour pages tiff": (pages([RGB, RGB[::-1]]), RGB, 0),
    "dicom": (dicom(DEEP_GREY, bits=12), DEEP_GREY, 0),
    "dicom without a preamble": (dicom(DEEP_GREY, preamble=False), DEEP_GREY, 0),
    "rescaled dicom": (dicom(DEEP_GREY, RescaleSlope=2, RescaleIntercept=-1024), DEEP_GREY * np.float32(2) - 1024, 0),
    "inverted dicom": (dicom(DEEP_GREY, "MONOCHROME1", 12), 4095 - DEEP_GREY, 0),
    "inverted 8-bit dicom": (dicom(GREY, "MONOCHROME1"), 255 - GREY, 0),
    "inverted signed dicom": (dicom(SIGNED, "MONOCHROME1"), -1 - SIGNED, 0),
    "inverted rescaled dicom": (
        dicom(DEEP_GREY, "MONOCHROME1", 12, RescaleSlope=2, RescaleIntercept=10),
        (4095 - DEEP_GREY) * np.float32(2) + 10,
        0,
    ),
    "padded dicom": (dicom(DEEP_GREY, PixelPaddingValue=5), np.where(DEEP_GREY == 5, np.float32("nan"), DEEP_GREY), 0),
    "dicom of frames": (dicom(STACK), BANDS[..., :1], 0),
    "colour dicom": (dicom(RGB, "RGB"), RGB, 0),
    "ycbcr dicom": (dicom(np.array(Image.fromarray(RGB).convert("YCbCr")), "YBR_FULL"), RGB, 3),
    "palette dicom": (dicom((Y < 12).astype(np.uint8), "PALETTE COLOR", **PALETTE_TAGS), TWO_COLOURS, 0),
    "rle dicom": (dicom(SIGNED, syntax=uid.RLELossless), SIGNED, 0),
    "jpeg-ls dicom": (dicom(DEEP_GREY, syntax=uid.JPEGLSLossless), DEEP_GREY, 0),
    "jpeg 2000 dicom": (
        dicom(SIGNED, syntax=uid.JPEG2000Lossless, stream=imagecodecs.jpeg2k_encode(SIGNED, codecformat="j2k")),
        SIGNED,
        0,
    ),
    "jpeg dicom": (
        dicom(RGB, "YBR_FULL", syntax=uid.JPEGBaseline8Bit, stream=pillow(RGB, "JPEG", quality=98, subsampling=0)),
        RGB,
        4,
    ),
    "12-bit jpeg dicom": (
        dicom(DEEP_GREY, bits=12, syntax=uid.JPEGExtended12Bit, stream=imagecodecs.jpeg8_encode(DEEP_GREY, 98)),
        DEEP_GREY,
        4,
    ),
    "lossless jpeg dicom": (
        dicom(DEEP_GREY, syntax=uid.JPEGLosslessSV1, stream=imagecodecs.jpeg8_encode(DEEP_GREY, lossless=True)),
        DEEP_GREY,
        0,
    ),
    "heic": (heic(RGB, chroma=444), RGB, 8),
    "grey heic": (heic(GREY), GREY, 4),
    "alpha heic": (heic(RGBA, chroma=444), np.where(LEFT, RGB, 255), 10),
}
