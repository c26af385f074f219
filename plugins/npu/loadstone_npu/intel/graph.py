"""The OpenVINO graph of one linear layer."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Graph:
    """``inputs @ weight.T`` in float16.

    The weight is an input too, not a constant. So a compiled graph holds no copy of it, and serves
    every layer of its shape.

    Attributes:
        element: OpenVINO's name for the weight's type: i4, i8, f16 or f32.
        groups: how many scales a row of integers has; 0 for a floating weight.
        transposed: whether a floating weight is stored as ``[columns, rows]``.
    """

    rows: int
    columns: int
    element: str
    groups: int = 0
    transposed: bool = False

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns} {self.element} layers"

    @property
    def operands(self) -> list[tuple[tuple[int, ...], str]]:
        """The shape and type of the weight, and of its scales if it has any.

        Groups come first, as in the graphs that OpenVINO's own LLM pipeline gives the compiler.
        """
        matrix = (self.columns, self.rows) if self.transposed else (self.rows, self.columns)
        if self.groups == 0:
            return [(matrix, self.element)]
        if self.groups == 1:
            return [(matrix, self.element), ((self.rows, 1), "f16")]
        grouped = self.groups, self.rows
        return [((*grouped, self.columns // self.groups), self.element), ((*grouped, 1), "f16")]

    def model(self, ov: Any, tokens: int) -> Any:
        ops = ov.opset13
        # With a leading 1, the NPU plugin does not take the tokens for a batch to run one by one.
        shapes = [((1, tokens, self.columns), "f16"), *self.operands]
        parameters = [
            ops.parameter(list(shape), getattr(ov.Type, element), name=name)
            for (shape, element), name in zip(shapes, ("inputs", "weight", "scale"), strict=False)
        ]
        inputs, weight, *scale = parameters
        if self.element != "f16":
            weight = ops.convert(weight, ov.Type.f16, name="values")
        if scale:
            weight = ops.multiply(weight, scale[0], name="scaled")
        if self.groups > 1:
            order = ops.constant([1, 0, 2], ov.Type.i32, name="order")
            matrix = ops.constant([self.rows, self.columns], ov.Type.i32, name="shape")
            weight = ops.transpose(weight, order, name="by_row")
            weight = ops.reshape(weight, matrix, False, name="matrix")
        # Names enter the cache's key, and those that OpenVINO makes up differ from run to run.
        product = ops.matmul(inputs, weight, False, not self.transposed, name="product")
        return ov.Model([ops.result(product, name="outputs")], parameters, "linear")
