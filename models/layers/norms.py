"""BatchNorm over groups of a fixed size, so that one device computes what eight do."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import BatchNormAct2d
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from diptych import dist
from diptych.configs.errors import UserError
from diptych.models.layers.norm_kernels import GroupByGroupFn, SideBySideFn

# On a GPU, a smaller group takes less time to copy than its own kernels take to launch. An estimate, from copies at
# 1 TB/s and 5 microseconds a launch.
LARGE_GROUP_BYTES = 2**21
LARGE_GROUP_BYTES_ON_A_CPU = 2**18  # likewise, but measured


class GroupedBatchNorm(_BatchNorm):
    """Normalises each run of `group_size` rows by its own statistics; with None, all ranks' rows together.

    A forward pass only adds the groups' statistics to `seen`. `RunningStatistics` applies them after the step.
    """

    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor
    seen: Tensor
    drop: Any
    act: Any
    frozen = False  # normalise by the running statistics in training too, and leave them as they are

    def __init__(self, norm: _BatchNorm, group_size: int | None) -> None:
        super().__init__(norm.num_features, norm.eps, norm.momentum or 0.1, norm.affine)
        self.load_state_dict(norm.state_dict(), strict=False, assign=True)
        self.weight, self.bias, self.group_size = norm.weight, norm.bias, group_size
        self.register_buffer("seen", self.running_mean.new_zeros(3, self.num_features), persistent=False)
        fused = isinstance(norm, BatchNormAct2d)
        self.drop, self.act = (norm.drop, norm.act) if fused else (None, None)
        self.train(norm.training)

    def forward(self, x: Tensor) -> Tensor:
        if x.is_mps:  # Apple's kernel gives wrong gradients for channels-last maps (pytorch issue 175189)
            x = x.contiguous()
        if self.frozen or not self.training:
            y = F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, False, 0.0, self.eps)
        else:
            groups = len(x) // self.group_size if self.group_size and len(x) % self.group_size == 0 else 1
            # The groups' means, their variances, and a row of ones that counts them. At momentum 1, a kernel replaces
            # the first two.
            statistics_3gc = self.seen.new_ones(3, groups, self.num_features)
            y = self._choose_way(x, groups)(x, statistics_3gc[0], statistics_3gc[1])
            if x.ndim == 4 and not torch.compiler.is_compiling() and x.is_contiguous():
                y = y.contiguous()  # some ways give channels-last, which `hardware.memory_format` may have ruled out
            self.seen += statistics_3gc.sum(1) if groups > 1 else statistics_3gc[:, 0]
        return y if self.act is None or self.drop is None else self.act(self.drop(y))

    @property
    def _spans_ranks(self) -> bool:
        return self.group_size is None and dist.get_world_size() > 1

    def _choose_way(self, x: Tensor, groups: int) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
        """All give the same result, and write each group's statistics into `means_gc` and `variances_gc`."""
        if torch.compiler.is_compiling() or x.is_mps:
            return self._by_formula
        if self._spans_ranks:
            return self._by_formula if x.is_cpu else self._synchronized
        large = LARGE_GROUP_BYTES_ON_A_CPU if x.is_cpu else LARGE_GROUP_BYTES
        return self._side_by_side if groups > 1 and x.nbytes < groups * large else self._group_by_group

    def _group_by_group(self, x: Tensor, means_gc: Tensor, variances_gc: Tensor) -> Tensor:
        """A kernel call for each group, which then fits a CPU's cache."""
        if len(means_gc) == 1:
            return F.batch_norm(x, means_gc[0], variances_gc[0], self.weight, self.bias, True, 1.0, self.eps)
        if not x.is_contiguous(memory_format=torch.channels_last):
            x = x.contiguous()  # given `out`, the kernel is silently wrong for any layout but these two
        return GroupByGroupFn.apply(x, self.weight, self.bias, means_gc, variances_gc, self.eps)

    def _side_by_side(self, x: Tensor, means_gc: Tensor, variances_gc: Tensor) -> Tensor:
        """One kernel call, with the groups as further channels. That costs two copies in each direction."""
        return SideBySideFn.apply(x, self.weight, self.bias, means_gc, variances_gc, self.eps)

    def _synchronized(self, x: Tensor, means_gc: Tensor, variances_gc: Tensor) -> Tensor:
        return dist.sync_batch_norm(x, self.weight, self.bias, means_gc[0], variances_gc[0], self.eps)

    def _by_formula(self, x: Tensor, means_gc: Tensor, variances_gc: Tensor) -> Tensor:
        last = x.movedim(1, -1)
        x_gnc = last.reshape(len(means_gc), -1, self.num_features).to(self.seen.dtype)
        mean = x_gnc.mean(1, keepdim=True)
        var, count = (x_gnc - mean).square().mean(1, keepdim=True), x_gnc.shape[1]
        if self._spans_ranks:
            means, variances = dist.concat_all_gather_with_grad(torch.cat([mean, var], 1)).split(1, 1)
            mean = means.mean(0, keepdim=True)
            var, count = (variances + (means - mean).square()).mean(0, keepdim=True), count * len(means)
        means_gc.copy_(mean[:, 0].detach())
        variances_gc.copy_(var[:, 0].detach() * (count / max(count - 1, 1)))
        y = (x_gnc - mean) * (var + self.eps).rsqrt()
        if self.affine:
            y = torch.addcmul(self.bias, y, self.weight)
        return y.to(x.dtype).reshape(last.shape).movedim(-1, 1)


def group_batch_norms(module: nn.Module, group_size: int | None) -> None:
    """Put a GroupedBatchNorm, with the same parameters and keys, in the place of each BatchNorm."""
    known = (_BatchNorm.forward, BatchNormAct2d.forward, nn.SyncBatchNorm.forward)
    for name, layer in list(module.named_modules()):
        if isinstance(layer, GroupedBatchNorm):
            layer.group_size = group_size
        elif isinstance(layer, _BatchNorm):
            if type(layer).forward not in known:
                raise UserError(f"This model's {type(layer).__name__} cannot be grouped. Choose another --model.")
            module.set_submodule(name, GroupedBatchNorm(layer, group_size))


def freeze_batch_norms(module: nn.Module) -> None:
    """Their gains and biases still learn."""
    group_batch_norms(module, None)
    for layer in module.modules():
        if isinstance(layer, GroupedBatchNorm):
            layer.frozen = True


class RunningStatistics:
    """Moves the running statistics once a step, towards the mean over all groups and ranks."""

    def __init__(self, module: nn.Module) -> None:
        self.norms = [layer for layer in module.modules() if isinstance(layer, GroupedBatchNorm)]
        self.widths = [norm.num_features for norm in self.norms]
        if self.norms:  # one table for all layers, so that a step's bookkeeping is a handful of kernels
            self.momentum = torch.cat([torch.full_like(n.running_mean, n.momentum or 0.1) for n in self.norms])

    def collect(self) -> Tensor:
        """The sums since the last call, flat, to be added up across ranks and handed to `update_running_stats`."""
        if not self.norms:
            return torch.zeros(0, device=dist.get_device())
        tables = [norm.seen for norm in self.norms]
        sums = torch.cat(tables, 1).flatten()
        torch._foreach_zero_(tables)
        return sums

    def update_running_stats(self, sums: Tensor, ok: Tensor) -> None:
        if not self.norms:
            return
        *totals, groups = sums.view(3, -1).to(self.momentum.dtype)
        for name, total in zip(("running_mean", "running_var"), totals):
            buffers = [getattr(norm, name) for norm in self.norms]
            old = torch.cat(buffers)
            new = torch.where(ok & (groups > 0), old.lerp(total / groups, self.momentum), old)
            torch._foreach_copy_(buffers, new.split(self.widths))
        torch._foreach_add_([norm.num_batches_tracked for norm in self.norms], [ok.long()] * len(self.norms))


@torch.no_grad()
def calibrate(encoder: nn.Module, batches: Iterable[Tensor]) -> None:
    """Set BatchNorm's running statistics from `batches`, as untrained weights need before they can be scored.

    Nothing is exchanged between ranks and nothing is drawn at random. Leaves the encoder in evaluation mode.
    """
    seen: dict[nn.Module, list[Tensor]] = {}

    def adopt(norm: nn.Module, statistics: Tensor) -> None:
        norm.get_buffer("running_mean").copy_(statistics[0])
        norm.get_buffer("running_var").copy_(statistics[1])

    def observe(norm: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        rows = inputs[0].movedim(1, -1).flatten(0, -2).to(norm.get_buffer("running_mean").dtype)
        if len(rows) > 1:
            mean = rows.mean(0)
            seen.setdefault(norm, []).append(torch.stack([mean, (rows - mean).square().sum(0) / (len(rows) - 1)]))
            adopt(norm, seen[norm][-1])

    norms = [layer for layer in encoder.modules() if isinstance(layer, _BatchNorm) and layer.track_running_stats]
    hooks = [norm.register_forward_pre_hook(observe) for norm in norms]
    encoder.eval()
    try:
        for images_bchw in batches if norms else ():
            encoder(images_bchw)
    finally:
        for hook in hooks:
            hook.remove()
    for norm, statistics in seen.items():
        adopt(norm, torch.stack(statistics).mean(0))
