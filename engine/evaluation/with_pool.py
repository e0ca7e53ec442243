"""The probe together with the pool: how much say the labels give the pool, and the one linear head that results."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from diptych.engine.evaluation.confidence import calibrate
from diptych.engine.evaluation.pool import Pool
from diptych.engine.evaluation.probe import Examples, Fit, LinearHead, fit_head, fit_path
from diptych.engine.evaluation.sampling import fold_masks

POOL_SHARES = (0.0, 0.5, 0.75, 1.0)  # of the calibrated logits; the probe has the rest


@dataclass(frozen=True)
class Mixture:
    """The factors on the logits of the two heads."""

    probe: float
    pool: float


class PooledProbe:
    """`labelled` has some rows of the matrix that `pool` was made of, or of its components. The others' label is -1.

    Both heads are cross-validated on all labels, and mixed as gives the lowest loss without more errors. Where that
    is the probe alone, or the labels are too few to tell, the pool is left out.
    """

    def __init__(self, labelled: Examples, pool: Pool) -> None:
        self.labelled = labelled
        self.pool = pool
        self.alone = fit_head(labelled)
        self.folds = fold_masks(labelled.labels.numpy(), labelled.groups_n[labelled.rows])
        self.mixture = Mixture(1 / self.alone.temperature, 0.0)
        self._probes = {bytes(len(labelled.rows)): self.alone.head}  # by the mask of the labels that were left out
        self._pool_heads: dict[bytes, LinearHead] = {}
        # Of the labelled images: those whose class is learned without their fold, and each head's logits for them.
        self.is_checked_m = np.zeros(len(labelled.rows), bool)
        self._unseen_mc = torch.zeros(2, len(labelled.rows), labelled.classes)
        for fold in self.folds:
            self.is_checked_m |= fold & np.isin(labelled.labels, labelled.labels[~fold])
            rows = labelled.rows[fold]
            self._unseen_mc[0, fold] = self._probe_without(fold).logits(labelled.subset(fold))
            self._unseen_mc[1, fold] = pool.logits(self._pool_head_without(fold), rows)
        if self.is_checked_m.any():
            probe_mc, pool_mc = self._unseen_mc[:, self.is_checked_m]
            self.mixture = _best_mixture(probe_mc, pool_mc, labelled.labels[self.is_checked_m])

    @property
    def uses_pool(self) -> bool:
        return self.mixture.pool > 0

    def unseen_logits(self) -> Tensor:
        """For each labelled image, from heads that were fitted without its fold. See `is_checked_m`."""
        return self.mixture.probe * self._unseen_mc[0] + self.mixture.pool * self._unseen_mc[1]

    def fit(self) -> Fit:
        """For examples that are the features themselves."""
        if not self.uses_pool:
            return self.alone
        of_pool = self.pool.on_features(self._pool_head_without(np.zeros(len(self.labelled.rows), bool)))
        head = LinearHead(
            self.mixture.probe * self.alone.head.weight_cd + self.mixture.pool * of_pool.weight_cd,
            self.mixture.probe * self.alone.head.bias_c + self.mixture.pool * of_pool.bias_c,
        )
        checked = self.is_checked_m
        return Fit(head, self.alone.decay, self.unseen_logits()[checked], self.labelled.labels[checked])

    def logits_without(self, left_out_m: np.ndarray, rows: np.ndarray) -> Tensor:
        """For these rows of the pool, from heads that have seen nothing of some labelled images and their groups."""
        logits_rc = torch.zeros(len(rows), self.labelled.classes)
        if left_out_m.all() or not len(rows):
            return logits_rc
        if self.mixture.probe:
            logits_rc += self.mixture.probe * self._probe_without(left_out_m).logits(self.labelled.with_rows(rows))
        if self.uses_pool:
            logits_rc += self.mixture.pool * self.pool.logits(self._pool_head_without(left_out_m), rows)
        return logits_rc

    def cross_validated_logits(self, folds: Sequence[np.ndarray]) -> Tensor:
        logits_mc = torch.zeros(len(self.labelled.rows), self.labelled.classes)
        for fold in folds:
            logits_mc[fold] = self.logits_without(fold, self.labelled.rows[fold])
        return logits_mc

    def guesses(self, folds: Sequence[np.ndarray]) -> np.ndarray:
        """The class of every row of the pool: first by all labels, then by those outside each fold.

        Labelled rows keep their label. What a fold leaves out, with its groups, gets -1.
        """
        labelled, found = self.labelled, []
        for fold in (np.zeros(len(labelled.rows), bool), *folds):
            classes_n = self.logits_without(fold, np.arange(len(self.pool))).argmax(1).numpy()
            classes_n[labelled.rows] = labelled.labels
            found.append(np.where(self._hidden_with(fold), -1, classes_n))
        return np.stack(found)

    def describe(self) -> str:
        """What the check found. Its figures are for choosing, and are no score."""
        unlabelled = f"The {len(self.pool) - len(self.labelled.rows):,} images without labels"
        if not (checked := int(self.is_checked_m.sum())):
            return f"{unlabelled} are left out, since the labels are too few to check that they help."
        alone, mixed = (
            int((logits_mc.argmax(1) == self.labelled.labels)[self.is_checked_m].sum())
            for logits_mc in (self._unseen_mc[0], self.unseen_logits())
        )
        if not self.uses_pool:
            return f"{unlabelled} are left out, since they did not help when {checked:,} labels were cross-validated."
        return (
            f"{unlabelled} are used. With them, {mixed:,} of {checked:,} cross-validated labels were predicted, and "
            f"without them {alone:,}."
        )

    def _probe_without(self, left_out_m: np.ndarray) -> LinearHead:
        if (key := left_out_m.tobytes()) not in self._probes:
            [self._probes[key]] = fit_path(self.labelled.subset(~left_out_m), [self.alone.decay])
        return self._probes[key]

    def _pool_head_without(self, left_out_m: np.ndarray) -> LinearHead:
        labelled, key = self.labelled, left_out_m.tobytes()
        if key not in self._pool_heads:
            self._pool_heads[key] = self.pool.fit(labelled.labels_n, labelled.classes, self._hidden_with(left_out_m))
        return self._pool_heads[key]

    def _hidden_with(self, left_out_m: np.ndarray) -> np.ndarray:
        groups_n = self.labelled.groups_n
        return np.isin(groups_n, groups_n[self.labelled.rows[left_out_m]])


def _best_mixture(probe_mc: Tensor, pool_mc: Tensor, labels_m: Tensor) -> Mixture:
    probe_scale, pool_scale = (1 / calibrate(logits_mc, labels_m, True)[0] for logits_mc in (probe_mc, pool_mc))
    found = []
    for share in POOL_SHARES:
        probe, pool = (1 - share) * probe_scale, share * pool_scale
        logits_mc = probe * probe_mc + pool * pool_mc
        if (logits_mc.argmax(1) == labels_m).sum() < (probe_mc.argmax(1) == labels_m).sum() and share:
            continue
        temperature = calibrate(logits_mc, labels_m)[0]
        found.append((calibrate(logits_mc, labels_m, True)[1], Mixture(probe / temperature, pool / temperature)))
    return min(found, key=lambda pair: pair[0])[1]
