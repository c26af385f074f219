import json

import pytest
import torch

import loadstone
from loadstone import CheckpointError, Layout, OptionError, PluginError, Step, hookimpl
from tests.models import assert_identical, edit_weights, reference


def offering(*answers):
    class Offer:
        @hookimpl
        def adapt_state_dict(self):
            return list(answers)

    return [Offer()]


def load(source, *answers, **options):
    return loadstone.load(source, device="cpu", plugins=offering(*answers), **options)


def steps_of(model, name):
    return next(e.steps for e in loadstone.report(model).entries if e.name == name)


def split_head(tensors):
    top, bottom = tensors.pop("lm_head.weight").chunk(2)
    tensors["head.top"], tensors["head.bottom"] = top.T.contiguous(), bottom.T.contiguous()


def fuse_head(tensors, context):
    tensors["lm_head.weight"] = torch.cat(
        [tensors.pop("head.top"), tensors.pop("head.bottom")], 1
    ).T
    return tensors


def on_head(name, function, **options):
    def apply(tensors, context):
        return tensors | {"lm_head.weight": function(tensors["lm_head.weight"])}

    return Step(name, apply, **options)


HALVES = Layout("halves", detect=lambda t: "head.top" in t, steps=[Step("fuse-head", fuse_head)])


@pytest.fixture
def expected(llama):
    """The model in `llama`, whose file now has the layout `HALVES`."""
    model = reference(llama)
    model.load_state_dict({n: t.clone() for n, t in model.state_dict().items()}, assign=True)
    edit_weights(llama, split_head)
    return model


def test_a_new_layout_fuses_tensors_with_plain_torch(llama, expected):
    model = load(llama, HALVES)
    assert_identical(model, expected)
    assert loadstone.report(model).layout == "halves"
    assert steps_of(model, "lm_head.weight") == ("fuse-head",)
    assert steps_of(model, "model.norm.weight") == ()


def test_a_layout_can_be_forced(llama, expected):
    shy = Layout("shy", detect=lambda tensors: False, steps=HALVES.steps)
    with pytest.raises(CheckpointError, match="read in the layout 'hf'.*shy"):
        load(llama, shy)
    assert_identical(load(llama, shy, layout="shy"), expected)
    with pytest.raises(CheckpointError, match="Missing: lm_head.weight"):
        load(llama, HALVES, layout="hf")


def test_an_unknown_layout_lists_the_known_ones(llama):
    with pytest.raises(OptionError, match="Did you mean 'meta'.*fms, .*halves, hf, meta"):
        load(llama, HALVES, layout="metta")


def test_layouts_chain(llama, expected):
    edit_weights(llama, lambda tensors: {name.upper(): t for name, t in tensors.items()})
    lower = Step("lower", lambda tensors, context: {n.lower(): t for n, t in tensors.items()})
    loud = Layout("loud", detect=lambda t: "HEAD.TOP" in t, steps=[lower], then="halves")
    model = load(llama, loud, HALVES)
    assert_identical(model, expected)
    assert steps_of(model, "lm_head.weight") == ("lower", "fuse-head")


def test_steps_extend_a_layout_where_they_say(llama, expected):
    model = load(
        llama,
        HALVES,
        on_head("add", lambda w: w + 1, layout="halves", before="double"),
        on_head("double", lambda w: w * 2, layout="halves"),
        on_head("negate", torch.neg, stage="final"),
        on_head("other-layout", torch.zeros_like, layout="meta"),
        on_head("other-model", torch.zeros_like, architectures="gpt2"),
    )
    assert torch.equal(model.lm_head.weight, -((expected.lm_head.weight + 1) * 2))
    assert steps_of(model, "lm_head.weight") == ("fuse-head", "add", "double", "negate")


def test_a_step_may_precede_one_that_also_says_where_it_goes(llama, expected):
    first = on_head("first", lambda w: w + 1, before="second")
    second = on_head("second", lambda w: w * 2, before="transformers")
    model = load(llama, HALVES, first, second)
    assert torch.equal(model.lm_head.weight, (expected.lm_head.weight + 1) * 2)


def test_one_name_may_serve_two_architectures(llama, expected):
    steps = [
        Step("fuse-head", lambda tensors, context: {}, architectures="gpt2"),
        Step("fuse-head", fuse_head, architectures="llama"),
    ]
    assert_identical(load(llama, Layout("two", detect=HALVES.detect, steps=steps)), expected)
    with pytest.raises(CheckpointError, match="steps for gpt2 models, and none for 'llama'"):
        load(llama, Layout("one", detect=HALVES.detect, steps=steps[:1]))


def test_a_layout_derives_a_config_and_sees_the_overrides(llama, expected):
    def derive(tensors, context):
        return raw | {"rms_norm_eps": context.overrides["bos_token_id"] / 8}

    raw = json.loads((llama / "config.json").read_text())
    (llama / "config.json").unlink()
    layout = Layout("derived", detect=HALVES.detect, steps=HALVES.steps, derive_config=derive)
    config = load(llama, layout, config={"bos_token_id": 4}).config
    assert (config.rms_norm_eps, config.bos_token_id) == (0.5, 4)


def always(tensors):
    return True


@pytest.mark.parametrize(
    ("answers", "message"),
    [
        ([Layout("meta", detect=always)], "each claim the layout 'meta'"),
        ([Layout("a", detect=always), Layout("b", detect=always)], "each claim the layout of"),
        (
            [Step("transformers", fuse_head)],
            "'transformers' is given twice, by .*hf.* and by .*Offer",
        ),
        ([Step("early", fuse_head, before="absent")], "before 'absent', which is not a step"),
        ([Layout("a", detect=always, then="a")], "circle: a > a"),
        ([Layout("a", detect=always, steps=[Step("d", fuse_head, stage="decode")])], "alone"),
        ([Step("broken", fuse_head)], "failed in the step 'broken': KeyError"),
        ([Step("empty", lambda tensors, context: None)], "must return a mapping"),
    ],
)
def test_faults_of_plugins_are_named(llama, answers, message):
    with pytest.raises(PluginError, match=message):
        load(llama, *answers)
