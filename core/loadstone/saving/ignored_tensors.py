"""The tensors of a source that its model class ignores, such as a multi-token-prediction head."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

import torch

from loadstone.base.errors import CheckpointError, join_names, warn
from loadstone.base.request import LoadRequest
from loadstone.checkpoint import Checkpoint
from loadstone.layouts.converter import LayoutConverter
from loadstone.lazy.encoded import holds_encoded
from loadstone.lazy.node import InMemory, Node
from loadstone.lazy.region import Region, blocks
from loadstone.lazy.tensor import node_of
from loadstone.model import bridge
from loadstone.planning.inputs import LoadInputs
from loadstone.plugins.manager import PluginManager
from loadstone.sources.companions import HELD_BYTES
from loadstone.sources.resolve import open_source

_SAMPLE_ELEMENTS = 1024


def _first_bytes(node: Node) -> bytes:
    first = next(blocks(node.shape, _SAMPLE_ELEMENTS), Region.whole(node.shape))
    return node.read(first).flatten().contiguous().view(torch.uint8).numpy().tobytes()


@dataclass(frozen=True)
class IgnoredTensors:
    """Small tensors are kept in memory. Large ones are read from the source again to be saved.

    Attributes:
        dropped: the tensors that the caller's own class or config leaves out. Only a save in place
            keeps them, since it would otherwise delete the only copy.
        large: each large tensor's name in the source, and the first bytes that identify it there.
        request: finds the source again.
    """

    nodes: Mapping[str, Node]
    dropped: frozenset[str]
    large: Mapping[str, tuple[str, bytes]]
    request: LoadRequest
    plugins: PluginManager

    @classmethod
    def of(cls, inputs: LoadInputs, request: LoadRequest, own_class: bool) -> IgnoredTensors:
        known = {slot.name for slot in inputs.slots}
        nodes = {n: node_of(t) for n, t in inputs.adapted.tensors.items() if n not in known}
        layers = {_strip_indices(name) for name in known} if request.config is not None else set()
        harmless = bridge.harmless_if_unused(inputs.model)
        dropped = frozenset(
            name
            for name in nodes
            if not harmless(name) and (not own_class or _strip_indices(name) in layers)
        )
        return cls(nodes, dropped, {}, request, inputs.plugins)

    def detach(self, inputs: LoadInputs) -> IgnoredTensors:
        """A copy that no longer needs the source's files. These must have been fetched."""
        if not self.nodes or inputs.checkpoint.folder is None:
            return self
        nodes, large, room = dict(self.nodes), {}, HELD_BYTES
        stored = {node_of(tensor): name for name, tensor in inputs.converter.tensors.items()}
        for name in sorted(nodes, key=lambda name: (name in self.dropped, nodes[name].nbytes)):
            node = nodes[name]
            if not holds_encoded(node) and (room := room - node.nbytes) >= 0:
                nodes[name] = InMemory(node.read(Region.whole(node.shape)).clone())
            else:
                large[name] = stored.get(node, name), _first_bytes(node)
        return dataclasses.replace(self, nodes=nodes, large=large)

    def collect(self, in_place: bool) -> tuple[dict[str, Node], list[Checkpoint]]:
        """The tensors to save, and any checkpoint that was opened to read them."""
        nodes = {n: node for n, node in self.nodes.items() if in_place or n not in self.dropped}
        wanted = {name: nodes.pop(name) for name in self.large if name in nodes}
        opened = []
        with suppress(CheckpointError):
            if wanted:
                opened.append(open_source(self.request, self.plugins))
                tensors = LayoutConverter(opened[0], self.request, self.plugins).tensors
            for name, old in wanted.items():
                key, sample = self.large[name]
                found = tensors.get(key, tensors.get(name))
                if found is None or found.shape != old.shape:
                    continue
                if _first_bytes(node_of(found)) == sample:
                    nodes[name] = node_of(found)
        if lost := sorted(wanted.keys() - nodes.keys()):
            warn(
                f"The model is saved without {join_names(lost)}, which its class does not use: its "
                "source no longer has them."
            )
        return nodes, opened


def _strip_indices(name: str) -> str:
    return re.sub(r"\.\d+\.", ".", name)
