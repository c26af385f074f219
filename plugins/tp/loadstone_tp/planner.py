"""The planner, which follows the user's plan, or else the model's own and what a trace shows."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from torch import nn

from loadstone import OptionError, Param
from loadstone_tp import hf_model
from loadstone_tp.options import TensorParallel, check_patterns, match_styles
from loadstone_tp.plan import ParamSharding, TPPlan
from loadstone_tp.tracing.blocks import Block, BlockBuilder, groups_in
from loadstone_tp.tracing.dependencies import find_dependencies, find_per_head_matrices
from loadstone_tp.tracing.example_inputs import make_examples
from loadstone_tp.tracing.groups import ColRowGroup, Unshardable, assign_shards, find_groups
from loadstone_tp.tracing.standalone import shard_standalone, supports_loss_parallel
from loadstone_tp.tracing.trace import Trace, record
from loadstone_tp.tracing.verifier import Verifier

_GROUP_STYLES = {"column", "row"}
_STANDALONE_STYLES = {"gather", "scatter", "embedding"}
_ADAPTER = re.compile(r"\.lora_[AB]\.")
_NO_GROUP = "it is in no column-then-row pair: something between them needs every feature"
_NOT_TRACED = "the trace did not reach it"


class Planner:
    def __init__(
        self, model: nn.Module, params: Mapping[str, Param], options: TensorParallel, size: int
    ):
        self.model, self.params, self.options, self.size = model, params, options, size
        self.has_user_plan = options.plan is not None
        self.plan = TPPlan()
        self.trace: Trace | None = None
        #: Why a matrix stays replicated.
        self.reasons: dict[str, str] = {}
        #: The parameters of a replicated LM head, including tied ones and adapters.
        self.head_params: list[str] = []
        self.vocabulary: list[str] = []
        if options.plan is not None:
            check_patterns(options.plan, params)
            self.styles = match_styles(options.plan, params)
            return
        inner = hf_model.unwrap(model)
        self.styles = match_styles(getattr(inner, "tp_plan", None) or {}, params)
        self.vocabulary = hf_model.find_vocabulary_weights(inner, params)
        if not options.split_head and (head := hf_model.find_lm_head(model)) is not None:
            self.plan.replicated_head = head
            tensors = model.get_submodule(head).parameters()
            self.head_params = hf_model.find_param_names(tensors, params)

    def make_plan(self) -> TPPlan:
        if not self.has_user_plan or _GROUP_STYLES.intersection(self.styles.values()):
            self.trace = self._record_trace()
        blocks = self._find_blocks(self.trace) if self.trace else []
        for block in blocks:
            self._add_block(block)
        self._add_standalone_layers()
        replicated = self._explain_replicated()
        self._check_complete(replicated)
        self.plan.notes = self._make_notes(blocks, replicated)
        return self.plan

    def _record_trace(self) -> Trace | None:
        examples = make_examples(self.model, self.options.example_inputs)
        # Flex attention would be compiled for every fake model, and it shows no operators.
        trace = record(self.model, examples, eager=hf_model.uses_flex_attention(self.model))
        if not trace.examples and not trace.eager:
            trace = record(self.model, examples, eager=True)
        if not trace.examples:
            reason = f"the model does not run on {trace.failures[0]}"
            self.reasons = dict.fromkeys(self.params, reason)
            return None
        return trace

    def _find_blocks(self, trace: Trace) -> list[Block]:
        deps = find_dependencies(trace)
        if per_head := find_per_head_matrices(trace, deps):
            self.trace = record(self.model, trace.examples, trace.eager, materialized=per_head)
            self.trace.has_cache = trace.has_cache
            trace, deps = self.trace, find_dependencies(self.trace)
        builder, blocks = BlockBuilder(trace, deps), []
        taken = {*self.vocabulary, *self.head_params}
        for group in sorted(find_groups(trace, deps), key=self._priority, reverse=True):
            if taken.intersection(group.matrices) or not self._is_allowed(group):
                continue
            encodings = (self.params[op.weight].encoding for op in group.rows if op.weight)
            unit = math.lcm(*(encoding.column_unit for encoding in encodings if encoding))
            try:
                assign_shards(group, trace, deps, self.size, unit)
                block = builder.build([group])
                names = {*group.shardings, *block.biases, *block.partial_grads}
                if taken & names:
                    raise Unshardable(f"another block has {min(taken & names)}")
            except Unshardable as error:
                self.reasons |= dict.fromkeys(group.matrices, str(error))
                continue
            blocks.append(block)
            taken |= names
        verifier = Verifier(self.model, trace, builder.merge_siblings(blocks))
        self.reasons |= verifier.drop_failing_blocks()
        self.plan.local_sizes = verifier.local_sizes(verifier.blocks)
        return verifier.blocks

    def _match_group(self, group: ColRowGroup) -> list[bool]:
        """For each matrix that is no adapter's, whether the given plan has the group's style."""
        styles = {op.weight: "row" for op in group.rows}
        styles |= {op.weight: "column" for op in group.columns}
        return [
            self.styles.get(name) == style
            for name, style in styles.items()
            if name is not None and not _ADAPTER.search(name)
        ]

    def _is_allowed(self, group: ColRowGroup) -> bool:
        if not self.has_user_plan:
            return not any(self.styles.get(name) == "replicate" for name in group.matrices)
        matches = self._match_group(group)
        if any(matches) and not all(matches):
            columns = ", ".join(dict.fromkeys(str(op.weight) for op in group.columns))
            reason = f"{columns} must be colwise together, and {group.rows[0].weight} rowwise"
            self.reasons |= dict.fromkeys(group.matrices, reason)
        return bool(matches) and all(matches)

    def _priority(self, group: ColRowGroup) -> tuple[bool, int]:
        """Of groups that share a matrix, the one that a plan names wins, and then the larger."""
        numel = sum(math.prod(self.params[name].shape) for name in group.matrices)
        return any(self._match_group(group)), numel

    def _add_block(self, block: Block) -> None:
        plan = self.plan
        for group in block.groups:
            plan.per_head_arguments |= group.per_head_arguments
            for name, sharding in group.shardings.items():
                if (sharding.replica_counts == self.size).all():
                    plan.partial_grads.add(name)
                else:
                    plan.shardings[name] = sharding
            if any(op.is_random for op in group.between):
                plan.random.update(block.partial_outputs)
            if len({stop - start for start, stop in group.bounds}) > 1:
                plan.uneven.update(block.partial_outputs)
        for name in block.biases:
            plan.shardings[name] = ParamSharding.on_first_rank(self.params[name].shape, self.size)
        plan.partial_grads |= block.partial_grads
        plan.partial_output_grads |= block.partial_output_grads
        for module, arguments in block.partial_input_grads.items():
            plan.partial_input_grads.setdefault(module, set()).update(arguments)
        for module, positions in block.partial_outputs.items():
            plan.partial_outputs.setdefault(module, set()).update(positions)

    def _add_standalone_layers(self) -> None:
        plan, trace = self.plan, self.trace
        named = [name for name, style in self.styles.items() if style in _STANDALONE_STYLES]
        for name in dict.fromkeys([*self.vocabulary, *named]):
            if name in plan.shardings or name in self.head_params or _ADAPTER.search(name):
                continue
            rowwise = self.styles.get(name) == "scatter"
            try:
                shard_standalone(plan, self.model, self.params, trace, name, self.size, rowwise)
            except Unshardable as error:
                self.reasons[name] = str(error)
        if trace and (head := hf_model.find_lm_head(self.model)) in plan.gather_outputs:
            weight = plan.gather_outputs[head]
            plan.loss_parallel_head = head if supports_loss_parallel(trace, weight) else None

    def _explain_replicated(self) -> dict[str, str]:
        """The matrices that are not sharded, each with the reason."""
        plan, trace, result = self.plan, self.trace, {}
        named = {*self.vocabulary, *self.styles, *(self.reasons if trace else ())}
        for name, param in self.params.items():
            is_matrix = param.input_dim is not None or name in named
            in_block = name in plan.shardings or name in plan.partial_grads
            if not is_matrix or in_block or _ADAPTER.search(name):
                continue
            if name in self.head_params:
                result[name] = "a loss may be computed from the head's weight (see split_head=)"
            else:
                traced = trace and trace.users[name]
                result[name] = self.reasons.get(name, _NO_GROUP if traced else _NOT_TRACED)
        return result

    def _check_complete(self, replicated: Mapping[str, str]) -> None:
        for name, reason in replicated.items():
            if self.has_user_plan and self.styles.get(name, "replicate") != "replicate":
                raise OptionError(
                    f"The plan cannot split {name} over {self.size} ranks: {reason}. Leave it "
                    "out, or use the styles colwise_gather_output and rowwise_split_input."
                )
        if not self.plan.shardings and self.plan.replicated_head is None:
            kind = type(hf_model.unwrap(self.model)).__name__
            why = next((f" {name} stays whole: {text}." for name, text in replicated.items()), "")
            raise OptionError(
                f"Tensor parallel finds nothing in {kind} to split over {self.size} ranks.{why} "
                "See TensorParallel's plan= and example_inputs=."
            )

    def _make_notes(self, blocks: Sequence[Block], replicated: Mapping[str, str]) -> list[str]:
        plan = self.plan
        notes: dict[str, list[str]] = defaultdict(list)
        given = "your plan" if self.has_user_plan else "the model's own plan"
        for group in groups_in(blocks):
            source = given if all(self._match_group(group)) else "inference"
            notes[f"Split by {source}"] += [n for n in group.matrices if n in plan.shardings]
        for layers in (plan.gather_outputs, plan.scatter_inputs, plan.embeddings):
            for name in layers.values():
                how = "by token" if name in self.vocabulary else f"by {given}, each on its own"
                notes[f"Split {how}"].append(name)
        if not self.has_user_plan:
            for name, reason in replicated.items():
                notes[f"Whole, because {_hide_layer_numbers(reason)}"].append(name)
        return [f"{label}: {_format_names(names)}." for label, names in notes.items() if names]


def _hide_layer_numbers(text: str) -> str:
    return re.sub(r"(?<=\.)\d+(?=[. ])", "*", text)


def _format_names(names: Iterable[str]) -> str:
    """List names briefly, as in ``layers.*.mlp.{up_proj, down_proj}``."""
    parents: dict[str, dict[str, None]] = defaultdict(dict)
    for name in names:
        parent, dot, child = _hide_layer_numbers(name).removesuffix(".weight").rpartition(".")
        parents[parent + dot][child] = None
    return ", ".join(
        parent + ("{" + ", ".join(children) + "}" if len(children) > 1 else next(iter(children)))
        for parent, children in parents.items()
    )
