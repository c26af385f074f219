import gc
import weakref

import pytest
import torch

import loadstone
from loadstone import Backend, OptionError, PluginError, PluginManager, hookimpl
from tests.models import assert_identical, outputs, tiny
from tests.rounding import assert_close


def plugin(**hooks):
    return type("Toy", (), {name: staticmethod(hookimpl(f)) for name, f in hooks.items()})()


def test_every_public_name_exists():
    assert all(getattr(loadstone, name) is not None for name in loadstone.__all__)
    assert {"load", "hookimpl"} < set(loadstone.__all__) <= set(dir(loadstone))


@pytest.mark.parametrize(
    ("hooks", "message"),
    [
        ({"select_devise": lambda: None}, "no hook 'select_devise'.*'select_device'"),
        ({"select_device": lambda device="cpu": None}, "never receive 'device'"),
        ({"select_device": lambda *, device: None}, "never receive 'device'"),
        ({"quantize": lambda: 1 / 0, "wrap_model": lambda modle: None}, "modle"),
        ({}, "no function marked"),
    ],
)
def test_a_malformed_plugin_is_refused_whole(llama, hooks, message):
    manager = PluginManager()
    with pytest.raises(PluginError, match=message):
        manager.register(plugin(**hooks))
    assert loadstone.plan(llama, quantize="int4", plugins=manager).entries


@pytest.mark.parametrize(
    ("hook", "message"),
    [
        (lambda: 1 / 0, "'Toy' failed in wrap_model: ZeroDivisionError"),
        (lambda: False, "'Toy' answered wrap_model with a bool"),
    ],
)
def test_a_failing_hook_names_its_plugin(llama, hook, message):
    with pytest.raises(PluginError, match=message):
        loadstone.plan(llama, plugins=[plugin(wrap_model=hook)])


def test_a_manager_replaces_the_installed_plugins(llama):
    with pytest.raises(OptionError, match="No installed plugin provides device"):
        loadstone.plan(llama, plugins=PluginManager(discover=False))


def test_objects_add_to_the_installed_plugins_and_nothing_leaks(llama):
    toy = plugin(quantize=lambda: loadstone.Quantizer("toy", lambda *_: loadstone.SymmetricInt(8)))
    first, second = PluginManager(), PluginManager()
    first.register(toy)
    for plugins in ([toy], toy, first):
        plan = loadstone.plan(llama, quantize="toy", plugins=plugins)
        assert plan["model.layers.0.mlp.up_proj.weight"].encoding == "int8/row"
    for plugins in (None, second):
        with pytest.raises(OptionError, match="'toy' is unknown"):
            loadstone.plan(llama, quantize="toy", plugins=plugins)
    second.register(toy, "other")
    assert [manager.plugins[-1].name for manager in (first, second)] == ["Toy", "other"]


def test_what_is_no_plugin_or_is_there_already_is_refused():
    manager, toy = PluginManager(), plugin(quantize=lambda: None)
    manager.register(toy)
    for candidate, message in [
        (type(toy), "is a class"),
        ("acme", "not the name 'acme'"),
        (plugin(quantize=lambda: None), "another name"),
        (loadstone.builtin.cpu, r"already, as 'cpu' \(from loadstone\)"),
    ]:
        with pytest.raises(PluginError, match=message):
            manager.register(candidate)


def test_each_hook_can_be_called_alone():
    model, request = tiny(), loadstone.LoadRequest("toy://", quantize="toy")
    backend = Backend("toy", torch.device("cpu"))
    checkpoint = loadstone.Checkpoint({}, name="toy")
    layout, quantizer = loadstone.Layout("toy", detect=bool), loadstone.Quantizer("toy", print)
    param = loadstone.Param("lm_head.weight", (128, 64), torch.float32, model.lm_head, "weight")
    change = loadstone.ModelChange("toy", print, stage="loaded")
    manager = PluginManager(discover=False)
    toy = plugin(
        select_device=lambda: backend,
        resolve_checkpoint=lambda: checkpoint,
        adapt_state_dict=lambda: (yield layout),
        quantize=lambda: [quantizer],
        shard_param=lambda param: loadstone.Shard(loadstone.Region.whole(param.shape)),
        wrap_model=lambda: change,
    )
    manager.register(toy)
    assert manager.select_device(request).name == "toy"
    assert manager.shard_param(param, None, model, request).answer.shape == (128, 64)
    claims = [
        *manager.resolve_checkpoint(request),
        *manager.adapt_state_dict(checkpoint, request),
        manager.quantize(request),
        *manager.wrap_model(model, backend, request),
    ]
    assert [claim.answer for claim in claims] == [checkpoint, layout, quantizer, change]
    assert {claim.plugin for claim in claims} == {"'Toy'"}


def test_each_plugin_has_a_state_of_its_own_for_each_plan(llama):
    models = []

    def remembering(name, rows):
        def wrap_model(model, state):
            assert state == {}
            state.update({name: rows, "model": model})
            models.append(weakref.ref(model))

        def shard_param(param, state):
            region = loadstone.Region.whole(param.shape).along(0, 0, state[name])
            return loadstone.Shard(region) if param.name in state else None

        return plugin(wrap_model=wrap_model, shard_param=shard_param)

    manager = PluginManager()
    manager.register(remembering("lm_head.weight", 8), "head")
    manager.register(remembering("model.norm.weight", 4), "norm")
    for _ in range(2):
        plan = loadstone.plan(llama, plugins=manager)
        assert plan["lm_head.weight"].held_shape == (8, 64)
        assert plan["model.norm.weight"].held_shape == (4,)
    gc.collect()
    assert [model() for model in models] == [None] * 4


def test_a_checkpoint_need_not_come_from_files():
    model = tiny()
    config = model.config.to_dict() | {"architectures": ["LlamaForCausalLM"]}
    checkpoint = loadstone.Checkpoint(model.state_dict(), name="toy", config=config)
    toy = plugin(resolve_checkpoint=lambda source: checkpoint if source == "toy://" else None)
    loaded = loadstone.load("toy://", plugins=[toy])
    assert_identical(loaded, model)
    assert loaded.lm_head.weight.data_ptr() != model.lm_head.weight.data_ptr()


def test_a_backend_decides_dtypes_groups_memory_and_uploads(llama):
    uploads, free = [], [1 << 30]
    backend = Backend(
        "toy",
        torch.device("cpu"),
        priority=1,
        dtypes=[torch.float32],
        group_size=64,
        free_memory=lambda: free[0],
        upload=lambda block: uploads.append(block.shape) or block,
    )
    plugins = [plugin(select_device=lambda: backend)]
    model = loadstone.load(llama, quantize="int4", plugins=plugins)
    entry = loadstone.report(model)["model.layers.0.mlp.up_proj.weight"]
    assert (entry.encoding, entry.kernel) == ("int4/g64", "dequantize")
    assert len(uploads) == 14
    on_kernels = loadstone.load(llama, quantize=loadstone.Quantization(group_size=64))
    assert_close(outputs(model), outputs(on_kernels))
    with pytest.raises(OptionError, match="toy has no float16"):
        loadstone.load(llama, device="toy", dtype="float16", plugins=plugins)
    free[0] = 1000
    with pytest.raises(loadstone.ResourceError, match="on cpu"):
        loadstone.load(llama, quantize="int4", plugins=plugins)
