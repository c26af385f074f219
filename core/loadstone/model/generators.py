"""Random numbers from a seed for one thread, which leave torch's own generators alone."""

from __future__ import annotations

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

# Initialisers that are not named here reach a mode as the methods that they call.
_RANDOM_OPS = frozenset(
    """rand randn randint randperm rand_like randn_like randint_like normal bernoulli binomial
    multinomial poisson _standard_gamma _sample_dirichlet uniform_ normal_ random_ bernoulli_
    cauchy_ exponential_ geometric_ log_normal_ kaiming_uniform_ kaiming_normal_ xavier_uniform_
    xavier_normal_ trunc_normal_ orthogonal_ sparse_""".split()  # noqa: SIM905
)


class PrivateGenerators(TorchFunctionMode):
    """Gives each random operator that has no generator a private one for its device."""

    def __init__(self, seed: int):
        super().__init__()
        self._seed = seed % (1 << 63)
        self._generators: dict[torch.device, torch.Generator] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **self.add_generator(func, args, kwargs or {}))

    def add_generator(self, func: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        if getattr(func, "__name__", None) not in _RANDOM_OPS:
            return kwargs
        given = (*args, *kwargs.values())
        if any(isinstance(value, torch.Generator) for value in given):
            return kwargs
        if (device := kwargs.get("device")) is None:
            devices = (value.device for value in given if isinstance(value, torch.Tensor))
            device = next(devices, None) or torch.get_default_device()
        device = torch.device("cpu" if str(device) == "meta" else device)
        if device not in self._generators:
            self._generators[device] = torch.Generator(device).manual_seed(self._seed)
        return {**kwargs, "generator": self._generators[device]}
