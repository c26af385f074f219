"""One class, saved by transformers and loaded by both."""

import warnings
from dataclasses import dataclass
from enum import Enum

import torch
import transformers
from transformers.models.auto import modeling_auto

import loadstone
from tests.sweep.shrink import Unbuildable, tiny_model

_TASKS = (
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
)
# transformers keeps some modules in float32 for both half precisions, and more for float16.
_DTYPES = ("auto", torch.bfloat16, torch.float16)
_OTHER_VALUES = "has other values"


class Verdict(Enum):
    """From best to worst."""

    IDENTICAL = "identical"
    LEFT_OUT = "left out"
    FAITHFUL = "as saved, unlike transformers"
    REFUSED = "refused with a clear error"
    DIFFERENT = "silently different"
    CRASHED = "crashed"


@dataclass(frozen=True)
class Outcome:
    verdict: Verdict
    detail: str = ""


def classes_by_type():
    """The names of each model type's causal-LM, seq2seq and masked-LM classes."""
    found = {}
    for task in _TASKS:
        for model_type, name in task.items():
            found.setdefault(model_type, {})[name] = None
    return {model_type: list(names) for model_type, names in sorted(found.items())}


def compare(class_name, folder):
    try:
        kind = getattr(transformers, class_name)
        original = tiny_model(kind)
        original.save_pretrained(folder)
    except Unbuildable as error:
        return Outcome(Verdict.LEFT_OUT, f"cannot be built tiny: {error}")
    except Exception as error:
        return Outcome(Verdict.LEFT_OUT, f"transformers cannot save it: {_described(error)}")
    outcomes = [_compare_loads(original, folder, dtype) for dtype in _DTYPES]
    return max(outcomes, key=lambda outcome: list(Verdict).index(outcome.verdict))


def _compare_loads(original, folder, dtype):
    try:
        expected, info = original.from_pretrained(folder, dtype=dtype, output_loading_info=True)
    except Exception as error:
        return Outcome(Verdict.LEFT_OUT, f"transformers cannot reload it: {_described(error)}")
    try:
        with warnings.catch_warnings():
            if not info["unexpected_keys"]:
                warnings.simplefilter("error", loadstone.LoadstoneWarning)
            model = loadstone.load(folder, device="cpu", dtype=dtype, progress=False)
    except (loadstone.LoadstoneError, loadstone.LoadstoneWarning) as error:
        return Outcome(Verdict.REFUSED, str(error).replace(str(folder), "FOLDER"))
    except Exception as error:
        return Outcome(Verdict.CRASHED, _described(error))

    found = differences(model, expected)
    if not found:
        return Outcome(Verdict.IDENTICAL)
    # Some initialisers in transformers write over values that it has just loaded.
    saved, ours = original.state_dict(), _tensors(model)
    faithful = all(
        fault == _OTHER_VALUES
        and name in saved
        and torch.equal(ours[name], saved[name].to(ours[name].dtype))
        for name, fault in found.items()
    )
    first = "; ".join(f"{name} {fault}" for name, fault in list(found.items())[:3])
    detail = f"with dtype={dtype}, in {len(found)} places: {first}"
    return Outcome(Verdict.FAITHFUL if faithful else Verdict.DIFFERENT, detail)


def differences(model, expected):
    """What is wrong with each tensor that is not exactly as expected."""
    ours, theirs = _tensors(model), _tensors(expected)
    found = dict.fromkeys(sorted(ours.keys() ^ theirs.keys()), "is in only one model")
    if type(model) is not type(expected):
        found["the class"] = f"is {type(model).__name__}"
    our_ties, their_ties = _first_names(ours), _first_names(theirs)
    for name in (name for name in ours if name in theirs):
        a, b = ours[name], theirs[name]
        if _form(a) != _form(b):
            found[name] = f"is {_form(a)}, not {_form(b)}"
        elif our_ties[name] != their_ties[name]:
            found[name] = f"is tied to {our_ties[name]}, not to {their_ties[name]}"
        elif not torch.equal(_bits(a), _bits(b)):
            found[name] = _OTHER_VALUES
    return found


def _tensors(model):
    return {
        **dict(model.named_parameters(remove_duplicate=False)),
        **dict(model.named_buffers(remove_duplicate=False)),
    }


def _first_names(tensors):
    """For each name, the first name of the same tensor."""
    first = {}
    return {name: first.setdefault(id(tensors[name]), name) for name in sorted(tensors)}


def _bits(tensor):
    return tensor.detach().flatten().contiguous().view(torch.uint8)


def _form(tensor):
    return f"{tensor.dtype} {list(tensor.shape)} on {tensor.device}"


def _described(error):
    return f"{type(error).__name__}: {error}"
