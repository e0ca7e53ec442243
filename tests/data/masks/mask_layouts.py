"""The same images and class maps, written as each labelling tool or data set would save them."""

import io
import json
import zlib

import numpy as np
import tifffile
from PIL import Image
from scipy import ndimage

NAMES = ["background", "apple", "leaf"]
COLOURS = np.array([(0, 0, 0), (0, 160, 0), (200, 0, 0)], np.uint8)
SHAPE = (60, 80)


def draw_scene(rng, classes=(1, 2), least=1, most=2):
    """An image, and its class map: some discs of each class, which lie apart."""
    rows, columns = np.mgrid[: SHAPE[0], : SHAPE[1]]
    classes_hw, places = np.zeros(SHAPE, np.uint8), iter(rng.permutation(12))
    for label in classes:
        for _ in range(rng.integers(least, most + 1)):
            y, x = np.array(divmod(next(places), 4)) * 20 + rng.integers(9, 12, 2)
            classes_hw[(rows - y) ** 2 + (columns - x) ** 2 <= rng.integers(6, 8) ** 2] = label
    paint = np.array([(60, 60, 60), (210, 50, 50), (50, 200, 70)])
    return (paint[classes_hw] + rng.normal(0, 12, (*SHAPE, 3))).clip(0, 255).astype(np.uint8), classes_hw


def draw_scenes(seed, count=9):
    """By name. A third of the images lack the first class, and a third the second."""
    rng = np.random.default_rng(seed)
    pattern = ("p{:02}", "{}", "IMG_{:04}", "plot ({})")[seed % 4]
    return {pattern.format(n): draw_scene(rng, [(1, 2), (1,), (2,)][n % 3]) for n in range(count)}


def encode(array, kind="PNG", palette=None, **options):
    image = Image.fromarray(array)
    if palette is not None:
        image.putpalette(np.ravel(palette).tolist())
    image.save(content := io.BytesIO(), kind, **options)
    return content.getvalue()


def npy(array):
    np.save(content := io.BytesIO(), array)
    return content.getvalue()


def geotiff(array, no_data):
    tifffile.imwrite(content := io.BytesIO(), array, extratags=[(42113, "s", 0, str(no_data), True)])
    return content.getvalue()


def white(where_hw):
    return where_hw * np.uint8(255)


def smoothed(array, how=Image.Resampling.BILINEAR):
    image = Image.fromarray(array)
    return np.asarray(image.resize((image.width * 5 // 4, image.height * 5 // 4), 0).resize(image.size, how))


def pieces(where_hw):
    numbers_hw, count = ndimage.label(where_hw)
    return [numbers_hw == number for number in range(1, count + 1)]


def present(classes_hw):
    return [(NAMES[label], classes_hw == label) for label in (1, 2) if (classes_hw == label).any()]


def on_clear_sheet(where_hw, colour):
    return np.dstack([np.full((*SHAPE, 3), colour, np.uint8), where_hw * np.uint8(160)])


# Each layout turns one image's name, pixels and class map into files.


def one_file(to_bytes, ending="png", **lists):
    def layout(name, image, classes):
        files = {f"images/{name}.png": encode(image), f"masks/{name}.{ending}": to_bytes(classes)}
        return files | {file.replace("__", "."): text.encode() for file, text in lists.items()}

    return layout


def file_for_each_class(image_path, mask_path, to_bytes=lambda where: encode(white(where)), each_object=False):
    def layout(name, image, classes):
        files = {image_path.format(name=name): encode(image)}
        for title, where in present(classes):
            for number, part in enumerate(pieces(where) if each_object else [where]):
                files[mask_path.format(name=name, title=title, number=number, label=NAMES.index(title))] = to_bytes(
                    part
                )
        return files

    return layout


def file_for_each_object(image_path, first_path, other_path=None):
    def layout(name, image, classes):
        files = {image_path.format(name=name): encode(image)}
        for number, part in enumerate(sorted(pieces(classes > 0), key=lambda part: zlib.crc32(part.tobytes()))):
            path = other_path if number and other_path else first_path
            noise = np.random.default_rng([number, *name.encode()]).bytes(16).hex()
            files[path.format(name=name, number=number, hash=noise)] = encode(white(part))
        return files

    return layout


def labelme_folder(name, image, classes):
    titles = [title for title, _ in present(classes)][:: 1 if name[-1] in "036" else -1]
    indexes = np.array([0, *(titles.index(title) + 1 if title in titles else 0 for title in NAMES[1:])], np.uint8)
    return {
        f"{name}_json/img.png": encode(image),
        f"{name}_json/label.png": encode(indexes[classes], palette=COLOURS),
        f"{name}_json/label_viz.png": encode(image // 2 + COLOURS[indexes[classes]] // 2),
        f"{name}_json/label_names.txt": "\r\n".join(["_background_", *titles, ""]).encode(),
    }


def labelme_voc(name, image, classes):
    objects = ndimage.label(classes > 0)[0].astype(np.uint8)
    return {
        f"JPEGImages/{name}.jpg": encode(image, "JPEG"),
        f"SegmentationClass/{name}.npy": npy(classes.astype(np.int32)),
        f"SegmentationClassPNG/{name}.png": encode(classes, palette=COLOURS),
        f"SegmentationClassVisualization/{name}.jpg": encode(image // 2 + COLOURS[classes] // 2, "JPEG"),
        f"SegmentationObjectPNG/{name}.png": encode(objects, palette=np.arange(30)),
        f"SegmentationObjectVisualization/{name}.jpg": encode(image // 2, "JPEG"),
        "class_names.txt": b"_background_\napple\nleaf",
    }


def cvat(name, image, classes):
    return {
        f"JPEGImages/{name}.jpg": encode(image, "JPEG"),
        f"SegmentationClass/{name}.png": encode(COLOURS[classes]),
        f"SegmentationObject/{name}.png": encode(COLOURS[classes][..., ::-1].copy()),
        "labelmap.txt": b"# label:color_rgb:parts:actions\napple:0,160,0::\nbackground:0,0,0::\nleaf:200,0,0::\n",
    }


def roboflow(name, image, classes):
    stem = f"train/{name}_jpg.rf.{name.encode().hex()}"
    table = b"Pixel Value, Class\n0, background\n1, apple\n2, leaf"
    return {f"{stem}.jpg": encode(image, "JPEG"), f"{stem}_mask.png": encode(classes), "train/_classes.csv": table}


def strokes_beside(filled_name, strokes_name):
    def layout(name, image, classes):
        return {
            f"{name}.jpg": encode(image, "JPEG"),
            f"{name}_{filled_name}.png": encode(classes),
            f"{name}_{strokes_name}.png": encode(classes * (np.arange(SHAPE[1]) % 4 == 0)),
            f"{name}_color_mask.png": encode(COLOURS[classes]),
        }

    return layout


def turned_photo(orientation, is_stored):
    """The file holds the image turned back, so that a viewer shows it as it is."""
    back = {2: np.fliplr, 3: lambda a: np.rot90(a, 2), 6: np.rot90, 8: lambda a: np.rot90(a, -1)}[orientation]
    exif = Image.Exif()
    exif[274] = orientation

    def layout(name, image, classes):
        mask = back(classes).copy() if is_stored else classes
        return {f"images/{name}.jpg": encode(back(image).copy(), "JPEG", exif=exif), f"masks/{name}.png": encode(mask)}

    return layout


def grey(*values, dtype=np.uint8):
    return lambda classes: np.array(values, dtype)[classes]


def numbered_with(**lists):
    return one_file(encode, **lists)


def either(*layouts):
    return lambda name, *scene: layouts[sum(name.encode()) % len(layouts)](name, *scene)


NAMED = {
    "labelme's folders": labelme_folder,
    "labelme's VOC": labelme_voc,
    "CVAT": cvat,
    "Roboflow": roboflow,
    "classes.txt": numbered_with(classes__txt="\ufeffbackground\napple\nleaf\n\n"),
    "a list without the background": numbered_with(classes__txt="apple\nleaf\n"),
    "labelme's labels.txt": numbered_with(labels__txt="__ignore__\n_background_\napple\nleaf\n"),
    "numbers and names": numbered_with(labelmap__txt="2 leaf\n1 apple\n0 background\n"),
    "nnU-Net": numbered_with(dataset__json=json.dumps({"labels": dict(zip(NAMES, range(3))), "numTraining": 9})),
    "id2label.json": numbered_with(id2label__json=json.dumps(dict(enumerate(NAMES)))),
    "names for three greys": one_file(lambda c: encode(grey(0, 128, 255)(c)), classes__txt="\n".join(NAMES)),
    "class_dict.csv": one_file(
        lambda c: encode(COLOURS[c]), class_dict__csv="name,r,g,b\nleaf, 200, 0, 0\nbackground,0,0,0\napple,0,160,0\n"
    ),
    "colours for a palette": one_file(
        lambda c: encode(c, palette=COLOURS), label_colors__txt="200 0 0\tleaf\n0 0 0\tbackground\n0 160 0\tapple\n"
    ),
    "Label Studio": file_for_each_class("images/{name}.png", "masks/{name}-{title}-{number}.png", each_object=True),
    "a class after the name": file_for_each_class("{name}.png", "{name}_{title}.png"),
    "and a number": file_for_each_class("{name}.png", "{name}_{title}_{number}.png", each_object=True),
    "and the word mask": file_for_each_class("{name}_img.png", "{name}_{title}_mask.png"),
    "a class before the name": file_for_each_class("images/{name}.png", "masks/{title}_{name}.png"),
    "a folder for each class": file_for_each_class("images/{name}.png", "masks/{title}/{name}.png"),
    "beside images/": file_for_each_class("images/{name}.png", "{title}/{name}.png"),
    "with the word masks": file_for_each_class("train/images/{name}.png", "train/{title}_masks/{name}.png"),
    "a folder of masks for each image": file_for_each_class("images/{name}.png", "masks/{name}/{title}.png"),
    "a folder for each sample": file_for_each_class("{name}/image.png", "{name}/{title}.png"),
    "with masks/ in it": file_for_each_class("{name}/{name}.png", "{name}/masks/{title}.png"),
    "class files of 0 and 1": file_for_each_class(
        "images/{name}.png", "masks/{title}/{name}.png", lambda where: encode(where.astype(np.uint8))
    ),
    "class files as JPEG": file_for_each_class(
        "images/{name}.png", "masks/{title}/{name}.jpg", lambda where: encode(white(where), "JPEG")
    ),
}
UNNAMED = {
    "numbers": one_file(encode),
    "16 bits": one_file(lambda c: encode(grey(0, 7, 300, dtype=np.uint16)(c), "TIFF"), "tif"),
    "NumPy": one_file(lambda c: npy(c.astype(np.int64)), "npy"),
    "colours": one_file(lambda c: encode(COLOURS[c])),
    "colours on a clear sheet": one_file(lambda c: encode(np.dstack([COLOURS[c], white(c > 0)]))),
    "palettes beside grey": either(one_file(encode), one_file(lambda c: encode(c, palette=COLOURS))),
    "palettes beside colours": either(
        one_file(lambda c: encode(COLOURS[c])), one_file(lambda c: encode(c, palette=COLOURS))
    ),
    "a no-data tag that is not used": one_file(lambda c: geotiff(c.astype(np.float32), -9999), "tif"),
    "predict's names": lambda name, image, c: {f"images/{name}.jpg": encode(image), f"masks/{name}.jpg.png": encode(c)},
    "numbered class folders": file_for_each_class("images/{name}.png", "masks/{label}/{name}.png"),
    "numbered class files": file_for_each_class("{name}.png", "{name}_class{label}.png"),
    "bare numbers that are classes": file_for_each_class("images/{name}.png", "masks/{name}_{label}.png"),
    "PixelAnnotationTool": strokes_beside("watershed_mask", "mask"),
    "strokes beside only the colours": lambda name, image, c: {
        path: content for path, content in strokes_beside("x", "mask")(name, image, c).items() if "_x." not in path
    },
    "a word and a number": file_for_each_class("images/{name}.png", "masks/grade{label}/{name}.png"),
    "scribbles": strokes_beside("mask", "scribble"),
    "strokes of an unheard-of name": strokes_beside("mask", "hints"),
    **{f"EXIF {turn}, as stored": turned_photo(turn, is_stored=True) for turn in (2, 3, 6)},
    **{f"EXIF {turn}, upright": turned_photo(turn, is_stored=False) for turn in (3, 8)},
}
BLURRED = {
    "greys as JPEG": one_file(lambda c: encode(grey(0, 128, 255)(c), "JPEG"), "jpg"),
    "colours as JPEG": one_file(lambda c: encode(COLOURS[c], "JPEG"), "jpg"),
    "a JPEG saved as PNG": one_file(
        lambda c: encode(np.asarray(Image.open(io.BytesIO(encode(grey(0, 100, 200)(c), "JPEG")))))
    ),
    "smooth greys": one_file(lambda c: encode(smoothed(grey(0, 128, 255)(c)))),
    "smooth dark greys": one_file(lambda c: encode(smoothed(grey(0, 20, 40)(c)))),
    "smooth colours": one_file(lambda c: encode(smoothed(COLOURS[c]))),
    "with Lanczos' ripples": one_file(lambda c: encode(smoothed(COLOURS[c], Image.Resampling.LANCZOS))),
    "some smooth, some not": either(
        one_file(lambda c: encode(COLOURS[c])), one_file(lambda c: encode(smoothed(COLOURS[c])))
    ),
}
ONE_CLASS = {
    "BUSI": file_for_each_object("a/{name}.png", "a/{name}_mask.png", "a/{name}_mask_{number}.png"),
    "numbered files": file_for_each_object("images/{name}.png", "masks/{name}_{number}.png"),
    "beside their image": file_for_each_object("{name}.png", "{name}_{number}.png"),
    "with a prefix": file_for_each_object("img_{name}.png", "mask_{name}_{number}.png"),
    "Data Science Bowl": file_for_each_object("{name}/images/{name}.png", "{name}/masks/{hash}.png"),
    "a numbered file in each image's folder": file_for_each_object("images/{name}.png", "masks/{name}/{number}.png"),
    "1 beside 255": either(one_file(lambda c: encode(white(c > 0))), one_file(lambda c: encode(grey(0, 1, 1)(c)))),
    "a palette beside 255": either(
        one_file(lambda c: encode(white(c > 0))), one_file(lambda c: encode(grey(0, 1, 1)(c), palette=COLOURS))
    ),
    "1 beside JPEG": either(
        one_file(lambda c: encode(white(c > 0), "JPEG"), "jpg"), one_file(lambda c: encode(grey(0, 1, 1)(c)))
    ),
    "white on a clear sheet": one_file(lambda c: encode(on_clear_sheet(c > 0, 255))),
    "black on a clear sheet": one_file(lambda c: encode(on_clear_sheet(c > 0, 0))),
    "no-data as the background": one_file(lambda c: geotiff((c > 0).astype(np.int16), 0), "tif"),
}


def write_tree(layout, scenes):
    return {path: content for name, scene in scenes.items() for path, content in layout(name, *scene).items()}
