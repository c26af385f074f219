"""Finding out how a model can be split, by running its code without its weights.

1. `recording` runs a twin of the model, in which a product with a weight gives noise.
2. `demand` walks that trace backwards: which inputs of a later product need which elements?
3. `cuts` finds the column-then-row groups in the answer, and shares their units among ranks.
4. `blocks` finds the modules at which results and gradients must be summed.
5. `proof` runs a rank's own twin, and compares its numbers with the whole one's.
"""
