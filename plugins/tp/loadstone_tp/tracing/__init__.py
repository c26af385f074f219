"""Finding out how a model can be sharded, by running its code without its weights.

1. `trace` records the operators of a `fake_model`, in which a matmul with a weight returns noise.
2. `dependencies` walks the trace backwards, to find the features that depend on each element.
3. `groups` pairs column-parallel with row-parallel matmuls, and assigns their heads to the ranks.
4. `blocks` finds the modules at which outputs and gradients must be all-reduced.
5. `verifier` runs one rank's fake model, and compares its numbers with those of the full one.
"""
