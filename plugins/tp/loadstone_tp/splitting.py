"""Choosing a split: from the user's plan, else the model's own, else from what the trace shows."""

from __future__ import annotations

import dataclasses
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from torch import nn
from transformers import PreTrainedModel

from loadstone import OptionError, Param
from loadstone_tp import plans
from loadstone_tp.inference.blocks import Block, Blocks
from loadstone_tp.inference.cuts import Cut, Unsplittable, applied_to_each_head, cuts_in, share_out
from loadstone_tp.inference.demand import demand_in
from loadstone_tp.inference.examples import examples_for, outermost
from loadstone_tp.inference.proof import Prover
from loadstone_tp.inference.recording import Trace, record
from loadstone_tp.inference.single import cut_alone
from loadstone_tp.inference.vocabulary import head_for_loss, head_of, vocabulary_of
from loadstone_tp.options import TensorParallel
from loadstone_tp.split import Held, Split

_PAIRED = ("column", "row")
_ALONE = ("gather", "scatter", "embedding")
_ADAPTER = re.compile(r"\.lora_[AB]\.")


class _Splitter:
    def __init__(
        self, model: nn.Module, params: Mapping[str, Param], options: TensorParallel, size: int
    ):
        self.model, self.params, self.size = model, params, size
        self.imposed = options.plan is not None
        plans.check_patterns(options.plan or (), params)
        self.styles = plans.styles_of(
            options.plan if options.plan is not None else plans.own_plan(model), params
        )
        self.vocabulary = [] if self.imposed else vocabulary_of(outermost(model), params)
        self.split = Split()
        #: Why a matrix stays whole.
        self.reasons: dict[str, str] = {}
        #: What belongs to a head that stays whole.
        self.kept: set[str] = set()
        if not self.imposed and not options.split_head:
            self.split.whole_head, self.kept = head_of(model, params)
        needless = self.imposed and not set(_PAIRED) & set(self.styles.values())
        self.trace = None if needless else self._traced(options.example_inputs)

    def _traced(self, example_inputs: object) -> Trace | None:
        examples = examples_for(self.model, example_inputs)
        # Flex attention would be compiled for every twin, and shows no operators.
        configs = [
            each.config for each in self.model.modules() if isinstance(each, PreTrainedModel)
        ]
        flex = any(config._attn_implementation == "flex_attention" for config in configs)
        trace = record(self.model, examples, eager=flex)
        if not trace.examples and not flex:
            trace = record(self.model, examples, eager=True)
        if not trace.examples:
            reason = f"the model does not run on {trace.failures[0]}"
            self.reasons = dict.fromkeys(self.params, reason)
            return None
        return trace

    def run(self) -> Split:
        blocks = [] if self.trace is None else self._blocks(self.trace)
        for block in blocks:
            self._add(block)
        alone = [name for name, style in self.styles.items() if style in _ALONE]
        for name in dict.fromkeys([*self.vocabulary, *alone]):
            if name not in self.split.held and name not in self.kept and not _ADAPTER.search(name):
                across = self.styles.get(name) == "scatter"
                try:
                    cut_alone(
                        self.split, self.model, self.params, self.trace, name, self.size, across
                    )
                except Unsplittable as error:
                    self.reasons[name] = str(error)
        if self.trace is not None:
            self.split.head = head_for_loss(self.model, self.trace, self.split.gathers)
        self._check_delivered()
        self.split.notes = self._notes(blocks)
        return self.split

    def _blocks(self, trace: Trace) -> list[Block]:
        demand = demand_in(trace)
        if shared := applied_to_each_head(trace, demand):
            again = record(self.model, trace.examples, trace.eager, shared)
            self.trace = trace = dataclasses.replace(again, generates=trace.generates)
            demand = demand_in(trace)
        finder, blocks, taken = Blocks(trace, demand), [], {*self.vocabulary, *self.kept}
        for cut in sorted(cuts_in(trace, demand), key=self._preference, reverse=True):
            if taken.intersection(cut.matrices) or not self._is_allowed(cut):
                continue
            rows = (self.params[op.weight].encoding for op in cut.rows if op.weight)
            try:
                unit = math.lcm(*(encoding.column_unit for encoding in rows if encoding))
                share_out(cut, trace, demand, self.size, unit)
                block = finder.of([cut])
                if common := taken.intersection([*cut.held, *block.once, *block.summed]):
                    raise Unsplittable(f"another block has {min(common)}")
            except Unsplittable as error:
                self.reasons |= dict.fromkeys(cut.matrices, str(error))
                continue
            blocks.append(block)
            taken.update(cut.held, block.once, block.summed)
        prover = Prover(self.model, trace, finder.joined(blocks))
        prover.prove()
        for block, reason in prover.dropped:
            self.reasons |= {name: reason for cut in block.cuts for name in cut.matrices}
        self.split.attributes = prover.attributes()
        return prover.blocks

    def _agrees(self, cut: Cut) -> list[bool | None]:
        """For each of the base's matrices, whether the plan has it so. None if it does not say."""
        roles = {op.weight: "row" for op in cut.rows} | {op.weight: "column" for op in cut.columns}
        return [
            self.styles[name] == role if name in self.styles else None
            for name, role in roles.items()
            if name is not None and not _ADAPTER.search(name)
        ]

    def _is_allowed(self, cut: Cut) -> bool:
        if not self.imposed:
            return not any(self.styles.get(name) == "whole" for name in cut.matrices)
        if any(agrees := self._agrees(cut)) and not all(agrees):
            columns = ", ".join(dict.fromkeys(str(op.weight) for op in cut.columns))
            reason = f"{columns} must be colwise together, and {cut.rows[0].weight} rowwise"
            self.reasons |= dict.fromkeys(cut.matrices, reason)
        return bool(agrees) and all(agrees)

    def _preference(self, cut: Cut) -> tuple[bool, int]:
        weights = sum(math.prod(self.params[name].shape) for name in cut.matrices)
        return any(self._agrees(cut)), weights

    def _add(self, block: Block) -> None:
        split = self.split
        split.summed |= block.summed
        split.gates |= block.gates
        split.tables |= {name: each for cut in block.cuts for name, each in cut.tables.items()}
        for name, held in (item for cut in block.cuts for item in cut.held.items()):
            if held.everywhere:
                split.summed.add(name)
            else:
                split.held[name] = held
        split.held |= {name: Held.once(self.params[name].shape, self.size) for name in block.once}
        for module, arguments in block.entries.items():
            split.entries.setdefault(module, set()).update(arguments)
        for module, places in block.exits.items():
            split.exits.setdefault(module, set()).update(places)
        if any(op.random for cut in block.cuts for op in cut.between):
            split.random.update(block.exits)
        if any(len({stop - start for start, stop in cut.bounds}) > 1 for cut in block.cuts):
            split.uneven.update(block.exits)

    def _reason(self, name: str) -> str:
        if name in self.kept:
            return "a loss may be computed from the head's weight (see split_head=)"
        if name in self.reasons:
            return self.reasons[name]
        if self.trace is None or not self.trace.users[name]:
            return "the trace did not reach it"
        return "it is in no column-then-row pair: something between them needs every feature"

    def _whole(self) -> list[str]:
        split, named = self.split, {*self.vocabulary, *self.styles}
        named.update(self.reasons if self.trace else ())
        return [
            name
            for name, param in self.params.items()
            if param.input_dim is not None or name in named
            if name not in split.held and name not in split.summed and not _ADAPTER.search(name)
        ]

    def _check_delivered(self) -> None:
        whole, kind = self._whole(), type(outermost(self.model)).__name__
        named = [name for name in whole if self.styles.get(name, "whole") != "whole"]
        if self.imposed and named:
            raise OptionError(
                f"The plan cannot split {named[0]} over {self.size} ranks: "
                f"{self._reason(named[0])}. Leave it out, or use the styles colwise_gather_output "
                "and rowwise_split_input."
            )
        if not self.split.held and self.split.whole_head is None:
            why = f" {whole[0]} stays whole: {self._reason(whole[0])}." if whole else ""
            raise OptionError(
                f"Tensor parallel finds nothing in {kind} to split over {self.size} ranks.{why} "
                "See TensorParallel's plan= and example_inputs=."
            )

    def _notes(self, blocks: Sequence[Block]) -> list[str]:
        split = self.split
        groups: dict[str, list[str]] = defaultdict(list)
        planner = "your plan" if self.imposed else "the model's own plan"
        for cut in (cut for block in blocks for cut in block.cuts):
            source = planner if all(self._agrees(cut)) else "inference"
            groups[f"Split by {source}"] += [n for n in cut.matrices if n in split.held]
        for name in (*split.gathers.values(), *split.scatters.values(), *split.embeddings.values()):
            label = "by token" if name in self.vocabulary else f"by {planner}, each on its own"
            groups[f"Split {label}"].append(name)
        for name in () if self.imposed else self._whole():
            groups[f"Whole, because {_folded(self._reason(name))}"].append(name)
        return [f"{label}: {_listed(names)}." for label, names in groups.items() if names]


def _folded(text: str) -> str:
    return re.sub(r"(?<=\.)\d+(?=[. ])", "*", text)


def _listed(names: Iterable[str]) -> str:
    """As in ``layers.*.mlp.{up_proj, down_proj}``."""
    parents: dict[str, dict[str, None]] = defaultdict(dict)
    for name in names:
        parent, dot, last = _folded(name).removesuffix(".weight").rpartition(".")
        parents[parent + dot][last] = None
    return ", ".join(
        parent + ("{" + ", ".join(lasts) + "}" if len(lasts) > 1 else next(iter(lasts)))
        for parent, lasts in parents.items()
    )


def split_of(
    model: nn.Module, params: Mapping[str, Param], options: TensorParallel, size: int
) -> Split:
    return _Splitter(model, params, options, size).run()
