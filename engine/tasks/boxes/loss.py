"""Which cells learn which object, and the losses.

The cells whose boxes and confidences already fit an object best are the ones that learn it, and a cell's confidence
learns how good its box is. This is task-aligned assignment (Feng and others, 2021).
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import generalized_box_iou_loss

from diptych.data.boxes.stored import CROWD, DIFFICULT, PLAIN

CELLS_FOR_AN_OBJECT = 9
CONFIDENCE_POWER, IOU_POWER = 0.5, 3.0
CENTRE_SPREAD = 0.35  # of an object's sides. Its middle is preferred, which decides while the boxes are still poor
EXTRA_MASS = 6.0  # about that of one object
TEACHERS_NOISE = 0.05  # a confidence below this is learned as 0


def box_losses(
    corners_bn4: Tensor,
    logits_bnc: Tensor,
    centres_n2: Tensor,
    targets_bm6: Tensor,
    stride: int,
    teacher_bnk: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The quality focal loss (Li and others, 2020), and the GIoU loss of the cells that learn an object.

    Both are means over the images, so they do not depend on how a batch is divided. `teacher_bnk` has the corners and
    confidences that each cell of an unlabelled view is to learn, and zeros for the labelled views.
    """
    with torch.no_grad():
        objects_bn, qualities_bn, counts_bn = assign(corners_bn4, logits_bnc.sigmoid(), centres_n2, targets_bm6, stride)
        own_bn6 = targets_bm6.gather(1, objects_bn[..., None].expand(-1, -1, 6))
        wanted_bnc = torch.zeros_like(logits_bnc).scatter_(2, own_bn6[..., 4:5].long(), qualities_bn[..., None])
        boxes_bn4 = own_bn6[..., :4]
        if teacher_bnk is not None:
            confidences_bnc = teacher_bnk[..., 4:] * (teacher_bnk[..., 4:] > TEACHERS_NOISE)
            wanted_bnc = wanted_bnc + confidences_bnc
            boxes_bn4 = torch.where(confidences_bnc.any(2, keepdim=True), teacher_bnk[..., :4], boxes_bn4)
            qualities_bn = qualities_bn + confidences_bnc.amax(2)
        mass_b = qualities_bn.sum(1) + EXTRA_MASS
    errors_bnc = F.binary_cross_entropy_with_logits(logits_bnc, wanted_bnc, reduction="none")
    errors_bn = (errors_bnc * (logits_bnc.sigmoid() - wanted_bnc).square()).sum(2) * counts_bn
    # A box that is turned inside out gets its sides back in order, so that GIoU stays within its bounds.
    starts_bn2, ends_bn2 = corners_bn4.chunk(2, dim=2)
    ordered_bn4 = torch.cat([starts_bn2.minimum(ends_bn2), starts_bn2.maximum(ends_bn2)], dim=2)
    misfits_bn = generalized_box_iou_loss(ordered_bn4, boxes_bn4) * qualities_bn
    return (errors_bn.sum(1) / mass_b).mean(), (misfits_bn.sum(1) / mass_b).mean()


def assign(
    corners_bn4: Tensor, confidences_bnc: Tensor, centres_n2: Tensor, targets_bm6: Tensor, stride: int
) -> tuple[Tensor, Tensor, Tensor]:
    """For each cell: its object, the confidence that it should have in it (0 for none), and whether it counts."""
    starts_bm12, ends_bm12 = targets_bm6[:, :, None, :2], targets_bm6[:, :, None, 2:4]
    kinds_bm1 = targets_bm6[..., 5:]
    sides_bm12 = (ends_bm12 - starts_bm12).clamp(min=2 * stride)  # so that even a tiny object has some cells
    offsets_bmn2 = (centres_n2 - (starts_bm12 + ends_bm12) / 2).abs() / sides_bm12
    is_inside_bmn = offsets_bmn2.amax(3) < 0.5

    ious_bmn = _ious(starts_bm12, ends_bm12, corners_bn4[:, None, :, :2], corners_bn4[:, None, :, 2:])
    own_bmn = confidences_bnc.mT.gather(1, targets_bm6[..., 4:5].long().expand(-1, -1, len(centres_n2)))
    central_bmn = torch.exp(-offsets_bmn2.square().sum(3) / (2 * CENTRE_SPREAD**2))
    fits_bmn = (own_bmn + 1e-3) ** CONFIDENCE_POWER * (ious_bmn + 1e-2) ** IOU_POWER * central_bmn
    fits_bmn *= is_inside_bmn & ((kinds_bm1 == PLAIN) | (kinds_bm1 == DIFFICULT))
    fits_bmn *= fits_bmn >= fits_bmn.topk(min(CELLS_FOR_AN_OBJECT, len(centres_n2))).values[..., -1:]

    # A cell that several objects want goes to the one for which it is nearest to the best.
    shares_bn, objects_bn = (fits_bmn / fits_bmn.amax(2, keepdim=True).clamp(min=1e-30)).max(1)
    best_ious_bm = (ious_bmn * (fits_bmn > 0)).amax(2)
    qualities_bn = shares_bn.sqrt() * best_ious_bm.gather(1, objects_bn).clamp(min=0.3)
    in_crowd_bn = (is_inside_bmn & (kinds_bm1 == CROWD)).any(1)
    return objects_bn, qualities_bn, (qualities_bn > 0) | ~in_crowd_bn


def _ious(starts_2: Tensor, ends_2: Tensor, other_starts_2: Tensor, other_ends_2: Tensor) -> Tensor:
    shared = (ends_2.minimum(other_ends_2) - starts_2.maximum(other_starts_2)).clamp(min=0).prod(-1)
    areas = (ends_2 - starts_2).prod(-1) + (other_ends_2 - other_starts_2).clamp(min=0).prod(-1)
    return shared / (areas - shared).clamp(min=1e-6)
