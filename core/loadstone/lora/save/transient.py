"""State that a model keeps from its load, which is of no use outside this process."""

from typing import Self


class Transient:
    """Deep copies of a model share this object, and a pickle has None in its place."""

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return type(None), ()
