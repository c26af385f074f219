"""Estimating a training step, by counting the live tensors while the model's own code runs one."""

from __future__ import annotations

import dataclasses
from functools import partial
from typing import Any

from torch import nn

from loadstone.base.errors import LoadstoneError, OptionError
from loadstone.base.training import Training
from loadstone.model.shape_tensors import ShapeMode
from loadstone.planning.inputs import LoadInputs
from loadstone.planning.ledger import Ledger
from loadstone.planning.offloading import count_bytes
from loadstone.planning.optimizers import Trained, state_bytes, update_bytes
from loadstone.planning.plan import Plan
from loadstone.planning.planner import BoundPlan
from loadstone.planning.shape_model import make_shape_model
from loadstone.planning.training_memory import TrainingMemory
from loadstone.planning.training_step import backward, forward, set_up_step, training_modes
from loadstone.plugins.claims import blame_plugin


def with_training(inputs: LoadInputs, plan: BoundPlan) -> Plan:
    """The plan with what ``train=`` and ``memory=`` ask for. The model is of no use afterwards."""
    summary = dataclasses.replace(plan.summary, memory_limit=inputs.request.memory_bytes)
    if (step := inputs.request.training) is None:
        return summary
    unknown = [c.answer for c in plan.changes if c.answer.strategy and not c.answer.simulate]
    warnings = [
        f"The strategy {change.strategy!r} does not simulate itself, so the estimate has the "
        "activations of the whole model, and none of the strategy's buffers."
        for change in unknown
    ]
    training = _estimate(inputs, plan, step, simulated=not unknown)
    return dataclasses.replace(summary, training=training, warnings=(*summary.warnings, *warnings))


def _estimate(
    inputs: LoadInputs, plan: BoundPlan, step: Training, simulated: bool
) -> TrainingMemory:
    device = inputs.backend.device
    model = make_shape_model(inputs, plan.jobs, split=simulated)
    set_up_step(inputs.model, step)
    trained, adapter_bytes = _trained_parts(inputs, plan, model)
    if not trained:
        raise OptionError(
            "Nothing in this model trains. To train a saved adapter further, pass "
            "lora=Lora(..., trainable=True)."
        )
    kept = [part for part in trained.values() if not part.offloaded]
    offloaded = [part for part in trained.values() if part.offloaded]
    offloaded_weights = count_bytes(job for job in plan.jobs if job.device != device)
    weights = plan.summary.weight_bytes + adapter_bytes - offloaded_weights
    gradients = sum(part.nbytes for part in kept)
    state = sum(state_bytes(step.optimizer, part) for part in kept)

    ledger = Ledger()
    ledger.add("gradients", gradients * step.gradient_accumulation)
    for param, part in trained.items():
        is_new = not (step.gradient_accumulation or part.offloaded)
        param.register_post_accumulate_grad_hook(partial(_take_grad, ledger, part.nbytes * is_new))
    for claim in plan.changes:
        if simulated and claim.answer.simulate is not None:
            with blame_plugin(claim.plugin, f"simulating the change {claim.answer.name!r}"):
                claim.answer.simulate(model, partial(ledger.allocate, "gathered"))
    overhead = _run(model, inputs, step, ledger)

    updating = gradients + update_bytes(step.optimizer, kept, device.type == "cpu")
    tensors = weights + state + max(ledger.peak, updating)
    return TrainingMemory(
        step=step,
        trainable_parameters=sum(part.numel for part in trained.values()),
        weight_bytes=weights,
        gradient_bytes=gradients,
        optimizer_bytes=state,
        activation_bytes=ledger.largest["activations"],
        gathered_bytes=ledger.largest["gathered"],
        offloaded_bytes=offloaded_weights
        + sum(part.nbytes + state_bytes(step.optimizer, part) for part in offloaded),
        tensor_bytes=tensors,
        overhead_bytes=overhead,
        peak_bytes=tensors + overhead,
    )


def _trained_parts(
    inputs: LoadInputs, plan: BoundPlan, model: nn.Module
) -> tuple[dict[Any, Trained], int]:
    """What trains, and the bytes of the adapters that a load attaches after its plan has run."""
    jobs = {id(job.match.slots[0].get()): job for job in plan.jobs if job.held is None}
    trained, adapter_bytes = {}, 0
    for param in model.parameters():
        part = Trained(tuple(param.shape), param.element_size())
        if job := jobs.get(id(param)):
            offloaded = job.device != inputs.backend.device
            part = Trained(job.entry.held_shape, param.element_size(), offloaded)
        elif param.is_floating_point():
            adapter_bytes += param.nbytes
        if param.requires_grad:
            trained[param] = part
    return trained, adapter_bytes


def _take_grad(ledger: Ledger, nbytes: int, param: Any) -> None:
    """A finished gradient is an activation no more. The rank keeps `nbytes` of it."""
    param.grad.shared.allocation = None
    param.grad = None
    ledger.add("gradients", nbytes)


def _run(model: nn.Module, inputs: LoadInputs, step: Training, ledger: Ledger) -> int:
    """Record the step in the ledger, and return the allocator's overhead, if that is known."""
    on_cpu = inputs.backend.device.type == "cpu"
    try:
        with ShapeMode(partial(ledger.allocate, "activations")), training_modes(on_cpu):
            loss = forward(model, inputs.model, step)
            overhead = ledger.cpu_overhead() if on_cpu else 0
            backward(loss)
            return overhead
    except LoadstoneError:
        raise
    except Exception as error:
        raise OptionError(
            f"Cannot estimate a training step: without weights, {type(inputs.model).__name__} "
            f"fails on {step.batch_size} x {step.sequence_length} tokens with {error!r}."
        ) from error
