"""`anomaly` against nearest patches on ImageNet's ResNet-18 (PatchCore), on the same splits.

    pip install elpv-dataset
    python benchmarks/anomalies.py TILES/parts.csv elpv [--init_weight W ...] [--splits 10] [--precision bf16]

A set is what --data_path takes, with a class named good. `elpv` is built from its package: cells without any sign of a
defect, against those that surely have one. Each split learns from whole groups of good images until it has 200, and
scores all images of the other groups. An image's features are computed once, and then go through the command's own
fitting and scoring in every split. --bad puts that many defective images among the good ones.

The peer squashes each image to 224 px, pools layer2 and layer3 3x3, joins them as unit vectors (which gains it several
points), and keeps a random 20,000 patches. A patch scores its distance to the nearest kept one, and an image the mean
of its highest 1%.
"""

import argparse
import math
import tempfile
import time
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path

import measure
import numpy as np
import torch
import torch.nn.functional as F
from few_label_score import DINOV2, RESNET
from sklearn.metrics import roc_auc_score

import diptych
from diptych.configs.sections import DataSettings
from diptych.configs.settings import UserFlags
from diptych.data.images import open_images
from diptych.data.sources.source import Source
from diptych.engine.evaluation.splits import with_groups
from diptych.engine.store.weights import read_weights
from diptych.engine.tasks.anomalies.fitting import PatchReader, fit
from diptych.engine.tasks.anomalies.targets import is_defective
from diptych.engine.tasks.anomalies.task import load_backbone
from diptych.models.backbones.features import feature_maps
from diptych.utils import hardware

GOOD_IMAGES, FALSE_ALARMS = 200, 0.05
PEER_PATCHES = 20_000
Split = tuple[np.ndarray, np.ndarray]  # the images that are learned from, and those that are scored


def list_solar_cells(folder: Path, most: int) -> Path:
    root = Path(str(files("elpv_dataset"))) / "data"
    cells = np.random.default_rng(0).permutation(
        [line.split() for line in (root / "labels.csv").read_text().splitlines()]
    )
    rows = [
        f"{root / path},{'defective' if float(level) else 'good'}" for path, level, _ in cells if float(level) in (0, 1)
    ]
    (folder / "elpv.csv").write_text("\n".join(["path,label", *rows[:most]]))
    return folder / "elpv.csv"


def draw_split(groups_n: np.ndarray, is_defective_n: np.ndarray, bad: int, seed: int) -> Split:
    rng = np.random.default_rng(seed)
    shuffled = rng.permutation(np.unique(groups_n[~is_defective_n]))
    good_n = np.concatenate([np.flatnonzero((groups_n == group) & ~is_defective_n) for group in shuffled])
    learned_n = np.concatenate([good_n[:GOOD_IMAGES], rng.permutation(np.flatnonzero(is_defective_n))[:bad]])
    return learned_n, np.flatnonzero(~np.isin(groups_n, groups_n[learned_n]))


def run_ours(source: Source, splits: list[Split], weights: str, precision: str) -> Iterator[np.ndarray]:
    flags = UserFlags({"precision": precision})
    model, _, window = load_backbone(flags, read_weights(weights), source.subset(splits[0][0]))
    read = PatchReader(model, source, window, kept_bytes=math.inf)
    for learned_n, scored_n in splits:
        memory = fit(read, learned_n, source.groups[learned_n], FALSE_ALARMS, seed=0).memory
        yield np.array([read.score(index, memory) for index in scored_n.tolist()])


@torch.inference_mode()
def run_peer(source: Source, splits: list[Split], precision: str) -> Iterator[np.ndarray]:
    encoder, patches = diptych.load_encoder(RESNET, input_size=224, resize="squash"), []
    for index in range(len(source)):
        with hardware.autocast(precision, torch.device("cpu")):
            _, maps = feature_maps(encoder.network, encoder.preprocess(np.array(source.read(index)))[None])
        fine, coarse = (F.normalize(F.avg_pool2d(map_1chw.float(), 3, 1, 1)) for map_1chw in maps[1:3])
        patches.append(torch.cat([fine, F.interpolate(coarse, fine.shape[2:], mode="bilinear")], 1)[0].flatten(1).T)
    for learned_n, scored_n in splits:
        good_nd = torch.cat([patches[index] for index in learned_n])
        mean_d = good_nd.mean(0)
        kept_md = good_nd[np.random.default_rng(0).permutation(len(good_nd))[:PEER_PATCHES]] - mean_d
        halves_m, scores = kept_md.square().sum(1) / 2, []
        for patches_nd in (patches[index] - mean_d for index in scored_n):
            with hardware.autocast(precision, torch.device("cpu")):
                closeness_nm = F.linear(patches_nd, kept_md, -halves_m)
            distances_n = (patches_nd - kept_md[closeness_nm.max(1).indices]).norm(dim=1)
            scores.append(float(distances_n.topk(math.ceil(len(distances_n) / 100)).values.mean()))
        yield np.array(scores)


def compare(path: str, args: argparse.Namespace) -> None:
    data = DataSettings(data_path=(path,))
    [source], _ = with_groups([open_images(data).all], data)
    is_defective_n = is_defective(source, ["good"])
    splits = [draw_split(source.groups, is_defective_n, args.bad, seed) for seed in range(args.splits)]
    truths = [is_defective_n[scored_n] for _, scored_n in splits]
    for name in ["peer"] * (not args.no_peer) + args.init_weight:
        started = time.process_time()
        is_peer = name == "peer"
        found = run_peer(source, splits, args.precision) if is_peer else run_ours(source, splits, name, args.precision)
        rows = []
        for truth_n, scores_n in zip(truths, found):
            rows.append({"AUROC": roc_auc_score(truth_n, scores_n)})
            if not is_peer:
                rows[-1] |= {"false alarms": np.mean(scores_n[~truth_n] > 1), "caught": np.mean(scores_n[truth_n] > 1)}
            figures = (f"{key} {rows[-1][key]:.1%} (mean {np.mean([row[key] for row in rows]):.1%})" for key in rows[0])
            seconds = time.process_time() - started
            print(
                f"{Path(path).name}, {name}, split {len(rows)}: {', '.join(figures)}; {seconds:.0f} s of CPU",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sets", nargs="+")
    parser.add_argument("--init_weight", nargs="*", default=[RESNET, DINOV2])
    parser.add_argument("--splits", type=int, default=10)
    parser.add_argument("--bad", type=int, default=0)
    parser.add_argument("--cells", type=int, default=700, help="of elpv, drawn at random")
    parser.add_argument("--precision", default="fp32", choices=("fp32", "bf16"))
    parser.add_argument("--no_peer", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, hardware.configured():
        for name in args.sets:
            compare(str(list_solar_cells(Path(folder), args.cells)) if name == "elpv" else name, args)
    print(measure.hardware())


if __name__ == "__main__":
    main()
