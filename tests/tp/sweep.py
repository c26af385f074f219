"""``python -m tests.tp.sweep [types...]``: every causal-LM type on two ranks, against one process.

For each type it prints the share of block weights that are split, and it fails if a split model's
logits, gradients or greedy tokens differ.
"""

import argparse
import os
import re
import sys
import tempfile
import textwrap
import warnings
from collections import Counter

from tests.ranks.workers import Ranks

_ATTENTION = re.compile(r"Attention|Attn|MLA")
_MLP = re.compile(r"mlp|ffn|feed_?forward|ff\.|fc\d|experts|moe|intermediate|\d\.output\.dense")


def _kind(whole, name):
    """By the names of classes and modules, which the plugin itself never looks at."""
    parts = name.split(".")[:-1]
    around = (whole.get_submodule(".".join(parts[:at])) for at in range(1, len(parts) + 1))
    if _MLP.search(name.lower()):
        return "MLP"
    return "attention" if any(_ATTENTION.search(type(m).__name__) for m in around) else "other"


def _shares(model, whole):
    """Of the matrices in numbered layers that a pass over text uses."""
    import loadstone

    plan, totals, cut = loadstone.report(model), Counter(), Counter()
    for name, parameter in whole.named_parameters():
        if parameter.ndim >= 2 and parameter.grad is not None and re.search(r"\.\d+\.", name):
            for kind in ("all", _kind(whole, name)):
                totals[kind] += parameter.numel()
                cut[kind] += parameter.numel() * (plan[name].held_shape != plan[name].shape)
    return {kind: cut[kind] / total for kind, total in totals.items()}


def _batch_that_runs(whole):
    """Some classes take no labels of the usual shape, no padding, or no cache in training."""
    from tests.tp.checks import batch_for

    full = batch_for(whole)
    batches = [full, full | {"use_cache": False}, {"input_ids": full["input_ids"]}]
    for batch in batches:
        try:
            whole(**batch).logits.square().mean().backward()
        except Exception:
            if batch is batches[-1]:
                raise
        else:
            whole.zero_grad()
            return batch
    return None


def _nudged(model):
    """Each weight moved by one rounding, to measure how far rounding alone moves a gradient."""
    import torch

    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        signs = torch.randint(2, parameter.shape, generator=generator) * 2 - 1
        parameter.data = torch.nextafter(parameter.data, signs * torch.inf)
    return model


def _on_rank(class_name, folder):
    import torch
    import transformers

    import loadstone
    from tests.sweep.shrink import tiny_model
    from tests.tp.checks import assert_same_pass, close

    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    loadstone.init_distributed(timeout=60)
    try:
        whole = tiny_model(getattr(transformers, class_name))
        batch = _batch_that_runs(whole)
    except Exception as error:
        return "left out", {}, f"it does not run tiny in transformers: {error!r}"
    loadstone.save(whole, path := f"{folder}/{torch.distributed.get_rank()}")
    whole = loadstone.load(path, model_class=class_name)
    try:
        model = loadstone.load(path, model_class=class_name, strategy="tp")
    except loadstone.OptionError as error:
        return "refused", {}, str(error)
    nudged = _nudged(loadstone.load(path, model_class=class_name, mmap=False))
    assert_same_pass(model, whole, batch, nudged)
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    try:
        expected = whole.generate(batch["input_ids"][1:], **options)
    except Exception:
        expected = None
    if expected is not None:
        found = model.generate(batch["input_ids"][1:], **options)
        close(torch.stack(found.logits), torch.stack(expected.logits), "generated logits")
        assert torch.equal(found.sequences, expected.sequences)
    shares, notes = _shares(model, whole), loadstone.report(model).notes
    both = min(shares.get("attention", 0), shares.get("MLP", 0)) > 0.5
    alone = any("each on its own" in note for note in notes)
    verdict = "both split, with gathering" if alone else "both split"
    detail = " ".join(note for note in notes if note.startswith("Whole"))
    return (verdict, shares, "") if both else ("partly split", shares, detail)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.tp.sweep", description=__doc__)
    parser.add_argument("types", nargs="*", help="model types, such as llama; by default, all")
    parser.add_argument("--ranks", type=int, default=2)
    options = parser.parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as classes

    if unknown := set(options.types) - set(classes):
        parser.error(f"not a causal-LM type: {', '.join(unknown)}")
    verdicts, ranks = Counter(), None
    print(f"{'':28}{'blocks':>7}{'attention':>10}{'MLP':>6}")
    for model_type in options.types or sorted(classes):
        ranks = ranks if ranks and ranks.alive else Ranks(options.ranks)
        with tempfile.TemporaryDirectory() as folder:
            try:
                verdict, shares, detail = ranks.run(_on_rank, classes[model_type], folder)[0]
            except AssertionError as error:
                verdict, shares, detail = "wrong", {}, str(error)[-700:]
        verdicts[verdict] += 1
        a, b, c = (f"{shares[k]:.0%}" if k in shares else "-" for k in ("all", "attention", "MLP"))
        line = f"{model_type:28}{a:>7}{b:>10}{c:>6}  {verdict}  {textwrap.shorten(detail, 700)}"
        print(line.rstrip(), flush=True)
    ranks.close()

    print("", *(f"{verdict:28}{count:7}" for verdict, count in verdicts.most_common()), sep="\n")
    both = sum(count for verdict, count in verdicts.items() if verdict.startswith("both"))
    built = verdicts.total() - verdicts["left out"]
    print(
        f"Attention and MLP are both split in {both} of {built} types: {both / (built or 1):.1%}."
    )
    return 1 if verdicts["wrong"] else 0


if __name__ == "__main__":
    sys.exit(main())
