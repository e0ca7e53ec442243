"""Small pictures, and ways to write them as files."""

import io
import struct

import cv2
import numpy as np
import pillow_heif
import pydicom
import tifffile
from PIL import Image
from pydicom import uid
from pydicom.encaps import encapsulate

Y, X = np.mgrid[:24, :32]
RGB = np.dstack([X * 7, Y * 10, 230 - 3 * (X + Y)]).astype(np.uint8)
GREY, DEEP = RGB[..., :1], RGB.astype(np.uint16) * 16 + 5
BANDS = (np.arange(13) * 300 + DEEP[..., :1]).astype(np.uint16)
SIGNED, FLOAT = DEEP[..., :1].astype(np.int16) - 1000, (GREY / 100 - 1).astype(np.float32)
LEFT = (X < 16)[..., None]


def pillow(pixels, kind, mode=None, **options):
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels.squeeze())
    (image.convert(mode) if mode else image).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def tiff(pixels, **options):
    tifffile.imwrite(file := io.BytesIO(), pixels.squeeze(), **options)
    return file.getvalue()


def npy(pixels):
    np.save(file := io.BytesIO(), pixels)
    return file.getvalue()


def opencv(pixels, suffix):
    return cv2.imencode(suffix, pixels[..., ::-1])[1].tobytes()


def palette(**options):
    image = Image.fromarray(LEFT[..., 0].astype(np.uint8))
    image.putpalette([200, 10, 10, 0, 0, 250])
    return pillow(image, **options)


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags.tobytes()


def raw_tiff(pixels, bits, photometric, samples=1, **more):
    """One strip of 32 x 24 pixels, for the kinds that tifffile does not write. `t530=[2, 2]` sets tag 530."""
    tags = {256: [32], 257: [24], 258: [bits], 259: [1], 262: [photometric], 273: [8], 277: [samples], 278: [24]}
    tags |= {279: [len(pixels)]} | {int(name[1:]): values for name, values in more.items()}
    entries = [
        struct.pack("<HHI2H", tag, 3, len(v), *[*v, 0][:2]) for tag, v in sorted(tags.items()) if v[0] is not None
    ]
    directory = struct.pack("<H", len(entries)) + b"".join(entries) + bytes(4)
    return b"II*\0" + struct.pack("<I", 8 + len(pixels)) + pixels + directory


def packed(values_hwc, bits):
    """Rows of samples of any depth, as TIFF stores them."""
    digits = values_hwc[..., None].astype(np.uint32) >> np.arange(bits)[::-1].astype(np.uint32) & 1
    return np.packbits(digits.astype(np.uint8).reshape(len(values_hwc), -1), axis=1).tobytes()


def subsampled(across, down, **more):
    """GREY as luma, under one colour."""
    luma = GREY[..., 0].reshape(24 // down, down, 32 // across, across).transpose(0, 2, 1, 3).reshape(-1, across * down)
    blocks = np.hstack([luma, np.full((len(luma), 2), (128, 148), np.uint8)])
    return raw_tiff(blocks.tobytes(), 8, 6, 3, t530=[across, down], **more)


def pages(planes, **options):
    """Written one at a time, as a loop over channels does."""
    with tifffile.TiffWriter(file := io.BytesIO()) as writer:
        for plane in planes:
            writer.write(plane, **options)
    return file.getvalue()


def ome_part(channel):
    """One file of a set of two, each of which holds a channel of DEEP."""
    planes = "".join(
        f'<TiffData FirstC="{c}" IFD="0" PlaneCount="1"><UUID FileName="c{c}.ome.tif">urn:uuid:{c}</UUID></TiffData>'
        for c in range(2)
    )
    sizes = 'SizeX="32" SizeY="24" SizeC="2" SizeZ="1" SizeT="1"'
    xml = (
        f'<OME UUID="urn:uuid:{channel}"><Image><Pixels DimensionOrder="XYCZT" {sizes}>{planes}</Pixels></Image></OME>'
    )
    return tiff(DEEP[..., channel], description=xml, metadata=None)


def dicom(pixels, photometric="MONOCHROME2", bits=None, *, syntax=None, stream=None, preamble=True, **tags):
    """With `syntax`, compressed by pydicom, or holding `stream`."""
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = uid.SecondaryCaptureImageStorage
    dataset.set_pixel_data(pixels.squeeze(), photometric, bits or 8 * pixels.itemsize, generate_instance_uid=False)
    dataset.SOPInstanceUID = "1.2.3"
    dataset.update(tags)
    if stream:
        dataset.file_meta.TransferSyntaxUID, dataset.PixelData = syntax, encapsulate([stream])
    elif syntax:
        dataset.compress(syntax, generate_instance_uid=False)
    if not preamble:
        del dataset.file_meta
    pydicom.dcmwrite(file := io.BytesIO(), dataset, enforce_file_format=preamble, implicit_vr=not preamble)
    return file.getvalue()


def heic(pixels, **options):
    pillow_heif.from_pillow(Image.fromarray(pixels.squeeze())).save(file := io.BytesIO(), quality=95, **options)
    return file.getvalue()


def palette_with_alpha():
    image = Image.fromarray(np.dstack([Y < 12, LEFT * 255]).astype(np.uint8))
    image = Image.frombytes("PA", image.size, image.tobytes())
    image.putpalette([200, 10, 10, 0, 0, 250])
    return pillow(image, "TIFF")
