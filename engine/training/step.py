"""One optimizer step: accumulation, the guard against non-finite numbers, and what follows a good step."""

import contextlib
import dataclasses
import logging
import random
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from diptych import dist
from diptych.configs.sections import ComputeSettings, OptimizerSettings
from diptych.engine.store.run.checkpoint import Checkpoint
from diptych.models.layers.norms import RunningStatistics
from diptych.models.layers.standardizing import standardized_together, standardizing_convolutions
from diptych.models.methods.base import Encodings, Inputs, Method, Metrics
from diptych.utils import hardware, memory
from diptych.utils.optim.optimizers import load_optimizer, make_optimizer, step_if
from diptych.utils.optim.schedules import Schedule

log = logging.getLogger("diptych")
T = TypeVar("T")

PREPARE_NUMBER = 1  # seeds the global generators for `prepare`. The parts of a step have the other numbers
PREPARE_STREAM = 0  # the order of the images and their stand-ins draw from streams of other numbers


class Stepper:
    """Holds the method, its optimizer and its schedule."""

    def __init__(
        self,
        method: Method,
        schedule: Schedule,
        optimizer: OptimizerSettings,
        compute: ComputeSettings,
        seed: int,
        group_size: int | None,
    ) -> None:
        """`group_size` is BatchNorm's. None stands for the whole batch, which then cannot be computed in parts."""
        self.method = method
        self.schedule = schedule
        self.seed = seed
        self.clip = optimizer.clip
        self.accum_steps = compute.accum_steps
        self.group_size = group_size
        self.is_updating = False  # while it is, the weights are of no whole step
        self.is_rehearsed = dist.get_world_size() == 1 or group_size is None
        self.precision = compute.precision
        self.device = dist.get_device()
        self.memory_format = hardware.memory_format(method, self.device)
        if compute.compile:
            method.compile()
        self.parallel_method = dist.data_parallel(method)  # DDP around it, or with one rank the method itself
        groups = method.parameter_groups(optimizer.layer_decay)
        self.optimizer = make_optimizer(optimizer.opt, groups, beta2=optimizer.ada or 0.999)
        self.parameters = [parameter for group in groups for parameter in group["params"]]
        self.statistics = RunningStatistics(method)
        # A CPU is faster a convolution at a time, and a compiler fuses the kernels itself. Standardizing them
        # together gives channels-last weights, which Apple's GPU must not get.
        one_at_a_time = self.device.type in ("cpu", "mps") or compute.compile or compute.grad_checkpoint
        self.joint_convolutions = [] if one_at_a_time else standardizing_convolutions(method)
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.precision == "fp16")

    def train_step(self, step: int, views: list[Tensor], labels: Tensor) -> Metrics:
        """The step's metrics, the same on all ranks. They stay tensors on the device, so the host need not wait."""
        self.schedule.apply(self.optimizer, step)

        # Forward and backward, in --accum_steps parts, or in more where memory runs out.
        inputs = self.prepare(step, views, labels)
        parts_before = self.accum_steps
        if not self.is_rehearsed:
            self._agree_on_parts(step, inputs)
        if dist.get_world_size() == 1:
            metrics = self._within_memory(lambda: self._compute_gradients(step, inputs), inputs)
        else:
            metrics = self._compute_gradients(step, inputs)
        if self.accum_steps != parts_before:
            log.info(f"Memory ran out, so each batch is now computed in {self.accum_steps} parts.")

        # Average the metrics and BatchNorm's batch statistics over the ranks, in one exchange.
        names = [name for name, value in metrics.items() if isinstance(value, Tensor)]
        own_metrics = torch.stack([torch.as_tensor(metrics[name]).detach() for name in names])
        averages = dist.allreduce(torch.cat([own_metrics, self.statistics.collect()])) / dist.get_world_size()
        mean_metrics, mean_statistics = averages[: len(names)], averages[len(names) :]

        # Update, if everything is finite. A skipped step changes nothing, which is why the running statistics move
        # here and not in the forward pass.
        self.scaler.unscale_(self.optimizer)
        norm = nn.utils.get_total_norm([p.grad for p in self.parameters if p.grad is not None])
        forward_is_finite = averages.isfinite().all()
        ok = forward_is_finite & norm.isfinite()
        if self.clip > 0:
            nn.utils.clip_grads_with_norm_(self.parameters, self.clip, norm)
        self.is_updating = True
        step_if(self.optimizer, ok)
        self.optimizer.zero_grad()
        self.statistics.update_running_stats(mean_statistics, ok)
        self.method.after_step(step / self.schedule.steps, ok)

        # In fp16, gradients overflow now and then while the loss scale finds its level. That is no fault, as long as
        # the scale can still fall. Scaling a 1 reads it without waiting for the device.
        scale_can_fall = self.scaler.scale(torch.ones_like(norm)) > 1
        faulty = ~ok & ~(forward_is_finite & scale_can_fall)
        self.scaler.update()
        self.is_updating = False
        return metrics | dict(zip(names, mean_metrics.clone())) | {"grad_norm": norm, "ok": ok, "faulty": faulty}

    def prepare(self, step: int, views: list[Tensor], labels: Tensor) -> Inputs:
        self._reseed(step, PREPARE_NUMBER)
        views = [view.contiguous(memory_format=self.memory_format) for view in views]
        return self.method.prepare(views, labels, np.random.default_rng([self.seed, PREPARE_STREAM, step]))

    def _compute_gradients(self, step: int, inputs: Inputs) -> Metrics:
        parts = self._parts(inputs)
        if len(parts) > 1 and self.method.couples_batch:
            return self._backward_coupled(step, parts, inputs)
        return self._backward(step, parts, inputs)

    def _parts(self, inputs: Inputs) -> list[list[Tensor]]:
        return [list(part) for part in zip(*(tensor.chunk(self.accum_steps) for tensor in inputs.tensors))]

    def _within_memory(self, work: Callable[[], T], inputs: Inputs) -> T:
        """Does it again in more parts until it fits. Each keeps BatchNorm's groups whole, so the step is the same."""
        while True:
            try:
                return work()
            except Exception as error:
                groups = len(inputs.tensors[0]) // self.group_size if self.group_size else 0
                more = [count for count in range(self.accum_steps + 1, groups + 1) if groups % count == 0]
                if not more or not memory.is_out_of_memory(error):
                    raise
            self.accum_steps = more[0]
            self._forget_gradients()
            memory.free_unused(self.device)

    def _agree_on_parts(self, step: int, inputs: Inputs) -> None:
        """Among several ranks, none can go back once the others wait for its gradients. So each first tries alone."""

        def rehearse() -> None:
            for_optimizer = [torch.empty_like(parameter) for parameter in 2 * self.parameters]
            encodings = self._encode(self.method, step, 0, self._parts(inputs)[0])
            torch.stack([rows.sum() for rows in encodings.values() if rows.requires_grad]).sum().backward()
            del for_optimizer

        def fitting_parts() -> int:
            with memory.explaining_out_of_memory(["grad_checkpoint"]):
                self._within_memory(rehearse, inputs)
            return self.accum_steps

        self.accum_steps = max(dist.gather_object(dist.together(fitting_parts)))
        self._forget_gradients()
        self.is_rehearsed = True

    def _forget_gradients(self) -> None:
        self.optimizer.zero_grad()
        self.statistics.collect()

    def _backward(self, step: int, parts: list[list[Tensor]], inputs: Inputs) -> Metrics:
        """The loss is a mean over images, so each part can go its whole way alone."""
        totals: Metrics = {}
        for number, part in enumerate(parts):
            with self._sharing_gradients(number == len(parts) - 1):
                encodings = self._encode(self.parallel_method, step, number, part)
                loss, metrics = self.method.loss(encodings, inputs._replace(tensors=part))
                self.scaler.scale(loss / len(parts)).backward()
            for name, value in {"loss": loss.detach(), **metrics}.items():
                totals[name] = totals.get(name, 0) + value / len(parts)
        return totals

    def _backward_coupled(self, step: int, parts: list[list[Tensor]], inputs: Inputs) -> Metrics:
        """Encode without a graph, differentiate the whole batch's loss, then encode each part again to pass that on.

        This is known as gradient caching. BatchNorm sees each group twice, which leaves the mean over groups as it is.
        """
        with torch.no_grad():
            pieces = [self._encode(self.method, step, number, part) for number, part in enumerate(parts)]
        whole = {name: torch.cat([piece[name] for piece in pieces]).requires_grad_() for name in pieces[0]}
        loss, metrics = self.method.loss(whole, inputs)
        self.scaler.scale(loss).backward()
        gradients = {name: rows.grad.chunk(len(parts)) for name, rows in whole.items() if rows.grad is not None}
        for number, part in enumerate(parts):
            with self._sharing_gradients(number == len(parts) - 1):
                encodings = self._encode(self.parallel_method, step, number, part)
                names = [name for name in gradients if encodings[name].requires_grad]
                torch.autograd.backward([encodings[n] for n in names], [gradients[n][number] for n in names])
        return {"loss": loss.detach(), **metrics}

    def _encode(self, model: nn.Module, step: int, number: int, part: list[Tensor]) -> Encodings:
        self._reseed(step, number + (number >= PREPARE_NUMBER))
        with (
            standardized_together(self.joint_convolutions, hardware.compute_dtype(self.precision)),
            hardware.autocast(self.precision, self.device),
        ):
            encodings = model(part)
        return {name: rows.to(hardware.weight_dtype(self.precision)) for name, rows in encodings.items()}

    def _reseed(self, step: int, number: int) -> None:
        """Drop path, mixup and erasing draw from global generators, which so need no saving."""
        seed = int(np.random.SeedSequence([self.seed, step, dist.get_rank(), number]).generate_state(1)[0])
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        if self.device.type in hardware.GPUS:
            torch.get_device_module(self.device).manual_seed(seed)

    @contextlib.contextmanager
    def _sharing_gradients(self, now: bool) -> Iterator[None]:
        model: Any = self.parallel_method
        with contextlib.nullcontext() if now or model is self.method else model.no_sync():
            yield

    def load_checkpoint(self, checkpoint: Checkpoint) -> None:
        """A resumed run keeps its warm-up, even if the number of images has changed."""
        self.schedule = dataclasses.replace(self.schedule, warmup_steps=checkpoint.warmup_steps)
        self.method.load_state_dict(checkpoint.module)
        load_optimizer(self.optimizer, checkpoint.optimizer)
        if checkpoint.scaler:
            self.scaler.load_state_dict(checkpoint.scaler)
