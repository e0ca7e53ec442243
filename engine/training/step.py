"""One optimizer step: accumulation, the guard against non-finite numbers, and what follows a good step."""

import contextlib
import dataclasses
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from diptych import dist
from diptych.configs.sections import ComputeSettings, OptimizerSettings
from diptych.engine.run.checkpoint import Checkpoint
from diptych.models.layers.norms import RunningStatistics
from diptych.models.methods.base import Encodings, Inputs, Method, Metrics
from diptych.utils import hardware
from diptych.utils.optim.optimizers import load_optimizer, make_optimizer, step_if
from diptych.utils.optim.schedules import Schedule


class Stepper:
    """Holds the method, its optimizer and its schedule. Calling it takes one step."""

    def __init__(
        self, method: Method, schedule: Schedule, optimizer: OptimizerSettings, compute: ComputeSettings, seed: int
    ) -> None:
        self.method = method
        self.schedule = schedule
        self.seed = seed
        self.clip = optimizer.clip
        self.parts = compute.accum_steps
        self.precision = compute.precision
        self.device = dist.get_device()
        if compute.compile:
            method.compile()
        self.model = dist.data_parallel(method)
        groups = method.parameter_groups(optimizer.layer_decay)
        self.optimizer = make_optimizer(optimizer.opt, groups, optimizer.ada or 0.999)
        self.parameters = [parameter for group in groups for parameter in group["params"]]
        self.statistics = RunningStatistics(method)
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.precision == "fp16")

    def __call__(self, step: int, views: list[Tensor], labels: Tensor) -> Metrics:
        """The step's figures, the same on all ranks. Tensors stay on the device, so the host need not wait."""
        self.schedule.apply(self.optimizer, step)
        inputs = self.prepare(step, views, labels)
        parts = [list(part) for part in zip(*(tensor.chunk(self.parts) for tensor in inputs.tensors))]
        if len(parts) > 1 and self.method.couples_batch:
            metrics = self._backward_coupled(step, parts, inputs)
        else:
            metrics = self._backward(step, parts, inputs)

        names = [name for name, value in metrics.items() if isinstance(value, Tensor)]
        figures = torch.stack([torch.as_tensor(metrics[name]).detach() for name in names])
        shared = dist.allreduce(torch.cat([figures, self.statistics.collect()])) / dist.get_world_size()
        self.scaler.unscale_(self.optimizer)
        norm = nn.utils.get_total_norm([p.grad for p in self.parameters if p.grad is not None], foreach=True)
        finite = shared.isfinite().all()
        ok = finite & norm.isfinite()
        if self.clip > 0:
            nn.utils.clip_grads_with_norm_(self.parameters, self.clip, norm, foreach=True)
        step_if(self.optimizer, ok)
        self.optimizer.zero_grad()
        self.statistics.update_running_stats(shared[len(names) :], ok)
        self.method.after_step(step / self.schedule.steps, ok)
        # In fp16, gradients overflow now and then while the loss scale finds its level. That is no fault.
        excused = finite & (self.scaler.scale(torch.ones_like(norm)) > 1)
        self.scaler.update()
        means = dict(zip(names, shared[: len(names)].clone()))
        return metrics | means | {"grad_norm": norm, "ok": ok, "faulty": ~ok & ~excused}

    def prepare(self, step: int, views: list[Tensor], labels: Tensor) -> Inputs:
        self._reseed(step, self.parts)
        return self.method.prepare(views, labels, np.random.default_rng([self.seed, 0, step]))

    def _backward(self, step: int, parts: list[list[Tensor]], inputs: Inputs) -> Metrics:
        """The loss is a mean over images, so each part can go its whole way alone."""
        totals: Metrics = {}
        for number, part in enumerate(parts):
            with self._sharing_gradients(number == len(parts) - 1):
                encodings = self._encode(self.model, step, number, part)
                loss, metrics = self.method.loss(encodings, inputs._replace(tensors=part))
                self.scaler.scale(loss / len(parts)).backward()
            for name, value in {"loss": loss.detach(), **metrics}.items():
                totals[name] = totals.get(name, 0) + value / len(parts)
        return totals

    def _backward_coupled(self, step: int, parts: list[list[Tensor]], inputs: Inputs) -> Metrics:
        """Encode without a graph, differentiate the whole batch's loss, then encode each part again to pass that on."""
        with torch.no_grad():
            pieces = [self._encode(self.method, step, number, part) for number, part in enumerate(parts)]
        whole = {name: torch.cat([piece[name] for piece in pieces]).requires_grad_() for name in pieces[0]}
        loss, metrics = self.method.loss(whole, inputs)
        self.scaler.scale(loss).backward()
        gradients = {name: rows.grad.chunk(len(parts)) for name, rows in whole.items() if rows.grad is not None}
        for number, part in enumerate(parts):
            with self._sharing_gradients(number == len(parts) - 1):
                encodings = self._encode(self.model, step, number, part)
                names = [name for name in gradients if encodings[name].requires_grad]
                torch.autograd.backward([encodings[n] for n in names], [gradients[n][number] for n in names])
        return {"loss": loss.detach(), **metrics}

    def _encode(self, model: nn.Module, step: int, number: int, part: list[Tensor]) -> Encodings:
        self._reseed(step, number)
        with hardware.autocast(self.precision, self.device):
            encodings = model(part)
        return {name: rows.to(hardware.weight_dtype(self.precision)) for name, rows in encodings.items()}

    def _reseed(self, step: int, number: int) -> None:
        """Drop path, mixup and erasing draw from global generators, which so need no saving."""
        seed = int(np.random.SeedSequence([self.seed, step, dist.get_rank(), number]).generate_state(1)[0])
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    @contextlib.contextmanager
    def _sharing_gradients(self, now: bool) -> Iterator[None]:
        model: Any = self.model
        with contextlib.nullcontext() if now or model is self.method else model.no_sync():
            yield

    def load_checkpoint(self, checkpoint: Checkpoint) -> None:
        """A resumed run keeps its warm-up, even if the number of images has changed."""
        self.schedule = dataclasses.replace(self.schedule, warmup_steps=checkpoint.warmup_steps)
        self.method.load_state_dict(checkpoint.module)
        load_optimizer(self.optimizer, checkpoint.optimizer)
        if checkpoint.scaler:
            self.scaler.load_state_dict(checkpoint.scaler)
