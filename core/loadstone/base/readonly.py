"""The base class of lazy, low-bit and offloaded tensors, which hold no dense values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn, Self

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from loadstone.base.errors import LoadstoneError


class ReadOnlyTensor(torch.Tensor):
    """A tensor with a shape, a dtype and a device, whose operators a subclass dispatches."""

    #: The message for any attempt to write.
    _read_only_reason = "This tensor is read-only."

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def _shell(
        cls,
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
        strides: Sequence[int] | None = None,
    ) -> Self:
        # Autograd cannot register an inference tensor as the view of an ordinary one.
        with torch.inference_mode(False):
            return torch.Tensor._make_wrapper_subclass(
                cls, shape, strides, dtype=dtype, device=device
            )

    def _values(self) -> torch.Tensor:
        raise NotImplementedError

    def _operand(self) -> torch.Tensor:
        """The values, for a model that is computing with them now."""
        return self._values()

    @classmethod
    def _refuse_write(cls) -> NoReturn:
        raise LoadstoneError(cls._read_only_reason)

    @classmethod
    def _check_writes(cls, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        for position, argument in enumerate(operator._schema.arguments):
            if argument.alias_info is not None and argument.alias_info.is_write:
                given = args[position] if position < len(args) else kwargs.get(argument.name)
                if any(isinstance(leaf, cls) for leaf in tree_leaves(given)):
                    cls._refuse_write()

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        cls._check_writes(func, args, kwargs)
        # Under inference mode, composite operators arrive whole.
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        return cls._dispatch(func, args, kwargs)

    @classmethod
    def _dispatch(cls, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run an operator that is not composite, and that writes to no tensor of this class."""
        raise NotImplementedError

    def __setitem__(self, index: Any, value: Any) -> None:
        self._refuse_write()

    @property
    def data(self) -> torch.Tensor:
        return self

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        self._refuse_write()

    def tolist(self) -> Any:
        return self._values().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self._values().numpy(force=force)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._values().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Self:
        return self


class DenseView(ReadOnlyTensor):
    """The values of a view of a read-only tensor. A write to them would be lost."""

    _dense: torch.Tensor

    @classmethod
    def of(cls, dense: torch.Tensor) -> Self:
        view = cls._shell(dense.shape, dense.dtype, dense.device, dense.stride())
        view._dense = dense
        return view

    @classmethod
    def run(cls, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run an operator on the values of its read-only arguments."""
        args, kwargs = tree_map_only(ReadOnlyTensor, lambda each: each._operand(), (args, kwargs))
        result = operator(*args, **kwargs)
        return tree_map_only(torch.Tensor, cls.of, result) if operator.is_view else result

    def _values(self) -> torch.Tensor:
        return self._dense

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._dense)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        cls._check_writes(func, args, kwargs or {})
        return cls.run(func, args, kwargs or {})


def operand(tensor: torch.Tensor) -> torch.Tensor:
    """An ordinary tensor, for a kernel that reads its memory."""
    return tensor._operand() if isinstance(tensor, ReadOnlyTensor) else tensor
