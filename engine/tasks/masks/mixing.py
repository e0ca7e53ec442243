"""With --labels: views in which a labelled image and an unlabelled one are mixed (Bai and others, 2023).

The mask is known on one side of a rectangle. On the other, it is what the moving average sees in the unlabelled image.
"""

from collections.abc import Iterable

import numpy as np

from diptych.configs.sections import Size, ViewSettings
from diptych.data.masks.legend import Legend
from diptych.data.views import params as vp
from diptych.data.views.maker import finish, stack_views
from diptych.data.views.resizing import squash
from diptych.data.views.with_masks import MaskViewMaker, window_slice
from diptych.engine.tasks.shared.pool import Partners

UNLABELLED = -1  # in a mask, where the view shows the partner
RECTANGLE_AREA = (0.25, 0.6)  # of the view
FIRST_DRAW = 2  # the labelled view has used the numbers of two views
INSIDE = 0.5


class MixedViewMaker(MaskViewMaker):
    """It gives the mixed views, the partners' views whole and in their own colours, and the masks."""

    def __init__(
        self, views: ViewSettings, size: Size, legend: Legend, window: Size, partners: Partners, first_epoch: int
    ) -> None:
        """Before `first_epoch`, it gives the labelled views alone."""
        super().__init__(views, size, legend, window)
        self.first_epoch = first_epoch
        self.partners = partners

    def __call__(self, images: Iterable[np.ndarray], indices: np.ndarray, seed: int, epoch: int) -> list[np.ndarray]:
        [(size, area)] = self.crops
        labelled_bhwc, masks_bhw = super().__call__(images, indices, seed, epoch)
        if epoch < self.first_epoch:
            return [labelled_bhwc, masks_bhw]
        uniform_bvn = vp.uniforms(seed, epoch, np.asarray(indices), FIRST_DRAW + 3)[:, FIRST_DRAW:]
        params_bp = vp.draw(uniform_bvn[:, :1], self.strengths, [size])[:, 0]
        boxes = vp.crop_candidates(uniform_bvn[:, 0], area, size)
        rectangles = vp.crop_candidates(uniform_bvn[:, 1], RECTANGLE_AREA, size)
        plain, coloured, shows_partner_bhw = [], [], np.zeros(masks_bhw.shape, bool)
        for row, index in enumerate(indices):
            *place, side = uniform_bvn[row, 2, :3]
            image = self.partners.read(seed, epoch, index)
            image = image[tuple(map(window_slice, image.shape, self.window, place))]
            image = squash(np.ascontiguousarray(image[vp.squashed_box(boxes[row], image.shape, size)]), size)
            switches, matrix_34 = params_bp[row, : vp.MATRIX].tolist(), params_bp[row, vp.MATRIX :].reshape(3, 4)
            plain.append(finish(image, [0.0] * vp.FLIP_X + switches[vp.FLIP_X :], matrix_34))
            coloured.append(finish(image, switches, matrix_34))
            shows_partner_bhw[row][vp.squashed_box(rectangles[row], size, size)] = True
            shows_partner_bhw[row] ^= side >= INSIDE  # half of the time, it is the labelled image that is pasted in
        labelled_bhwc, coloured_bhwc = np.split(stack_views([*labelled_bhwc, *coloured], size), 2)
        mixed_bhwc = np.where(shows_partner_bhw[..., None], coloured_bhwc, labelled_bhwc)
        return [mixed_bhwc, stack_views(plain, size), np.where(shows_partner_bhw, np.int16(UNLABELLED), masks_bhw)]
