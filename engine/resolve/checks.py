"""Refusals that depend on several settings, or on the ranks of this launch."""

from diptych import dist
from diptych.configs.errors import UserError
from diptych.configs.settings import Settings
from diptych.models.methods.base import Method


def check_settings(settings: Settings, method: type[Method], images: int) -> None:
    batch = settings.schedule.bs
    ranks = dist.get_world_size()
    parts = settings.compute.accum_steps
    group = settings.layers.bn_group_size
    if batch > images:
        raise UserError(f"A batch of {batch} needs more than the {images:,} training images. Lower --bs.")
    if batch % ranks:
        raise UserError(f"--bs {batch} does not divide among {ranks} ranks. Use a multiple, or other ranks.")
    if batch // ranks % parts:
        raise UserError(f"--accum_steps {parts} does not divide a rank's {batch // ranks} images of --bs {batch}.")
    share = batch // ranks // parts
    if settings.layers.sbn and (parts > 1 or group):
        other = "--accum_steps" if parts > 1 else "--bn_group_size"
        raise UserError(f"--sbn makes one group of the whole batch, which excludes {other}. Drop it, or --sbn false.")
    if not settings.layers.sbn and (group is None or share % group):
        raise UserError(
            f"{f'--bn_group_size {group} does not divide' if group else 'No --bn_group_size of 2 to 32 divides'} the "
            f"{share} images that a rank computes at once (--bs {batch}, {ranks} ranks, --accum_steps {parts}). "
            "Change one of these; a resumed run can change only the last two."
        )
    views = settings.views.large_views + settings.views.small_views
    counts = method.view_counts
    if views not in counts:
        takes = f"{counts[0]} to {counts[-1]} views" if len(counts) > 1 else "one view"
        raise UserError(
            f"{settings.run.method} takes {takes} of an image, not {views}. See --large_views and --small_views."
        )
