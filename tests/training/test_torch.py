"""Recipes among torch's own features."""

import copy
import io
import pickletools
import zipfile

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import lowbit
from lowbit import Recipe
from lowbit.torch_backend import use_recipe
from tests.training.common import error, layer, operands


def network(recipe="nvfp4", **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(45, 48), nn.GELU(), nn.Dropout(0.1), nn.Linear(48, 37))
    use_recipe(model, recipe, **options)
    return model


def tensors():
    x, weight, g = map(torch.tensor, operands())
    return x.requires_grad_(), weight.requires_grad_(), g


def gradients(model, call=None, seed=1):
    """All of them, as one vector."""
    x, _, g = tensors()
    model.zero_grad()
    if seed is not None:
        torch.manual_seed(seed)
    y = (call or model)(x)
    y.backward(g.to(y.dtype))
    return torch.cat([each.grad.flatten() for each in (x, *model.parameters())])


def saved_bytes(call, *besides):
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        call()
    return sum(storages.values()) - sum(storages.get(each.data_ptr(), 0) for each in besides)


@pytest.mark.parametrize(("recipe", "share"), [("mxfp8", 0.52), ("nvfp4", 0.29)])
@pytest.mark.parametrize("compiled", [False, True])
def test_activations_stay_packed(recipe, share, compiled):
    # Few outputs, since a compiler may keep the weight packed as well.
    x, weight = (torch.randn(n, 128, dtype=torch.bfloat16, requires_grad=True) for n in (512, 2))
    torch.compiler.reset()
    function = layer(recipe, None)
    function = (
        torch.compile(function, fullgraph=True, backend="aot_eager") if compiled else function
    )
    assert 0.25 < saved_bytes(lambda: function(x, weight), weight) / x.nbytes < share
    assert saved_bytes(lambda: layer(recipe)(x, weight.detach()), weight) == 0


def test_every_kind_of_key():
    def of(key):
        x, weight, g = tensors()
        y = layer("mxfp4", key)(x, weight)
        if isinstance(key, torch.Tensor):
            key += 1  # As a step counter would.
        return torch.autograd.grad(y, weight, g)[0]

    assert torch.equal(of(2**64 - 3), of(torch.tensor(-3)))
    drawn = of(torch.Generator().manual_seed(4))
    torch.manual_seed(4)
    assert torch.equal(of(None), drawn)
    assert not torch.equal(of(None), drawn)


def test_parameters_stay_and_none_undoes_it():
    plain, model = network(None), network(None)
    parameters = dict(model.named_parameters())
    assert use_recipe(model, "fp8") == use_recipe(model, "mxfp4") == ["0", "3"]
    assert all(parameters[name] is each for name, each in model.named_parameters())
    assert list(model.state_dict()) == list(plain.state_dict())
    x = tensors()[0]
    assert torch.equal(model[0](x), layer("mxfp4")(x, model[0].weight, model[0].bias))
    assert use_recipe(model, None) == ["0", "3"]
    assert torch.equal(gradients(model), gradients(plain))
    assert [vars(each).keys() for each in model.modules()] == [
        vars(each).keys() for each in plain.modules()
    ]


def test_bits_follow_the_seed_and_torchs_state():
    model = network()
    model[2].p = 0
    first, state = gradients(model), torch.get_rng_state()
    second = gradients(model, seed=None)
    assert error(second, first) > 0.05
    torch.set_rng_state(state)
    assert torch.equal(gradients(model, seed=None), second)
    use_recipe(model, "nvfp4", seed=2**64 - 1)
    assert error(gradients(model), first) > 0.05


def test_twin_layers_draw_different_bits():
    twins = nn.ModuleList([nn.Linear(45, 37)])
    twins.append(copy.deepcopy(twins[0]))
    use_recipe(twins, "mxfp8")
    gradients(twins, lambda x: twins[0](x) + twins[1](x))
    assert error(twins[0].weight.grad, twins[1].weight.grad) > 0.01


def test_accumulation_averages_the_noise():
    model, (x, _, g) = (
        network(Recipe(gradient=lowbit.as_recipe("mxfp4").gradient)).eval(),
        tensors(),
    )
    right, errors = gradients(network(None).eval())[x.numel() :], []
    for count in range(1, 65):
        model(x).backward(g)
        errors.append(
            error(torch.cat([p.grad.flatten() for p in model.parameters()]) / count, right)
        )
    assert errors[-1] == pytest.approx(errors[0] / 8, rel=0.15)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_bits(reentrant):
    model = network()
    again = gradients(model, lambda x: checkpoint(model, x, use_reentrant=reentrant))
    assert torch.equal(again, gradients(model))


def test_a_recomputation_with_another_key_still_cancels_its_rotation():
    x, weight, g = tensors()
    y = checkpoint(layer(Recipe(hadamard=16), torch.Generator()), x, weight, use_reentrant=False)
    assert error(torch.autograd.grad(y, weight, g)[0], g.T @ x.detach()) < 1e-6


def test_autocast_narrows_only_the_result():
    x, weight, g = tensors()
    wide = layer("nvfp4")(x, weight)
    right = torch.autograd.grad(wide, (x, weight), g.bfloat16().float())
    with torch.autocast("cpu", torch.bfloat16):
        y = layer("nvfp4")(x, weight)
        got = torch.autograd.grad(y, (x, weight), g.bfloat16())
        assert network()(x).dtype == y.dtype == torch.bfloat16
    assert torch.equal(y, wide.bfloat16())
    assert all(map(torch.equal, got, right))


def test_a_loss_scaler_sees_an_overflow():
    model, scaler = network(), torch.amp.GradScaler("cpu", init_scale=2.0**30)
    optimizer, before = torch.optim.SGD(model.parameters(), 1), model[0].weight.clone()
    with torch.autocast("cpu", torch.float16):
        loss = model(tensors()[0]).float().sum()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    assert torch.equal(model[0].weight, before)
    assert scaler.get_scale() == 2**29


@pytest.mark.parametrize("recipe", ["fp8", "nvfp4"])
def test_compiled_whole(recipe):
    torch.compiler.reset()
    model = network(recipe)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert torch.equal(gradients(model, compiled), gradients(model))
    assert error(gradients(model, compiled, seed=None), gradients(model)) > 0.01


@pytest.mark.whole
def test_compiled_with_sizes_that_vary_and_after_a_change_of_recipe():
    torch.compiler.reset()
    model = network().eval()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager", dynamic=True)
    for recipe, tokens in [("nvfp4", 64), ("nvfp4", 33), (None, 33), ("mxfp8", 33)]:
        use_recipe(model, recipe)
        x, found = torch.randn(tokens, 45), []
        for call in (model, compiled):
            torch.manual_seed(0)
            found.append(torch.autograd.grad(call(x).square().sum(), model[0].weight)[0])
        assert torch.equal(*found)


@pytest.mark.whole
def test_inductor_with_autocast_and_checkpointing():
    torch.compiler.reset()
    model = network().eval()

    @torch.compile(fullgraph=True)
    def call(x):
        with torch.autocast("cpu", torch.bfloat16):
            return checkpoint(model, x, use_reentrant=False)

    first, second = (gradients(model, call, seed) for seed in (1, 2))
    assert torch.equal(gradients(model, call), first)
    assert 0.05 < error(first, second) < 0.4
    assert error(first, gradients(model)) < 0.4


def test_copies_and_pickles_use_their_own_weights():
    model, file = network(seed=3), io.BytesIO()
    torch.save(model, file)
    pickled = zipfile.ZipFile(file).read("archive/data.pkl")
    named = [str(text) for _, text, _ in pickletools.genops(pickled) if "lowbit" in str(text)]
    assert named
    assert not [text for text in named if "._" in text]
    file.seek(0)
    copies, right = [copy.deepcopy(model), torch.load(file, weights_only=False)], gradients(model)
    nn.init.zeros_(model[0].weight)
    for each in copies:
        assert torch.equal(gradients(each), right)


def test_torch_func():
    x, weight, g = (each.detach() for each in tensors())

    def loss(weight, x, g):
        return (layer("nvfp4")(x, weight) * g).sum()

    x, g = x.reshape(2, 35, -1), g.reshape(2, 35, -1)
    each = torch.vmap(torch.func.grad(loss), (None, 0, 0))(weight, x, g)
    right = [
        torch.autograd.grad(loss(weight.requires_grad_(), *row), weight)[0] for row in zip(x, g)
    ]
    assert error(each.detach(), torch.stack(right)) < 1e-6
    total = torch.func.grad(lambda w: torch.vmap(loss, (None, 0, 0))(w, x, g).sum())(weight)
    assert error(total.detach(), sum(right)) < 1e-6


def test_other_derivatives_are_refused():
    x, weight, g = tensors()
    dx, dw = torch.autograd.grad(layer("fp8")(x, weight), (x, weight), g, create_graph=True)
    for gradient, leaf in ((dx, weight), (dw, x)):
        with pytest.raises(NotImplementedError, match="only first derivatives"):
            torch.autograd.grad(gradient.square().sum() + leaf.sum(), leaf)
    with pytest.raises(NotImplementedError, match="jvp"):
        torch.func.jvp(lambda x: layer("fp8")(x, weight), (x,), (x,))


def test_a_result_can_be_written_and_a_changed_weight_is_noticed():
    x, weight, g = tensors()
    y = layer("fp8")(x, weight).relu_()
    y.backward(g, retain_graph=True)
    weight.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        y.backward(g)


def test_the_meta_device():
    model = network().to("meta")
    model(torch.empty(3, 45, device="meta")).sum().backward()
    assert model[0].weight.grad.shape == (48, 45)


def test_bad_arguments_change_nothing():
    model = network(None)
    for arguments, words in [
        ({"recipe": "fp5"}, "recipe"),
        ({"recipe": "fp8", "seed": -1}, "seed"),
        ({"recipe": "fp8", "skip": "nowhere"}, "matches no"),
    ]:
        with pytest.raises(ValueError, match=words):
            use_recipe(model, **arguments)
    assert use_recipe(model, None) == []
