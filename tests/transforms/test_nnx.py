import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jfloat as jf
from tests.transforms.helpers import (
    KEY,
    RECIPE,
    assert_leaves_close,
    quantized_dot_general,
)

RULES = {"head/*": None, "*": RECIPE}
X = jax.random.normal(KEY, (6, 40))


class Network(nnx.Module):
    def __init__(self, dot_general=jax.lax.dot_general):
        rngs = nnx.Rngs(0)
        self.layers = nnx.List(
            [nnx.Linear(40, 40, dot_general=dot_general, rngs=rngs) for _ in range(2)]
        )
        self.norm, self.dropout = nnx.BatchNorm(40, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
        self.head = nnx.Linear(40, 3, rngs=rngs)

    def encode(self, x):
        return self.layers[0](x)

    def get_last_layer(self):
        return self.layers[-1]

    def __call__(self, x, sow_hidden=False):
        hidden = self.layers[1](self.dropout(self.norm(self.encode(x))))
        if sow_hidden:
            self.sow(nnx.Intermediate, "hidden", hidden)
        return self.head(hidden)


def create_reference():
    return Network(quantized_dot_general)


def get_mutable_state(model):
    return nnx.state(model, (nnx.Param, nnx.BatchStat, nnx.RngCount))


def compute_loss(model, x):
    return (model(x) ** 2).mean()


def train_model(model, loss, jit=nnx.jit):
    """Update `model` three times, and return the losses."""
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)

    @jit
    def run_step(model, optimizer, x):
        value, gradients = nnx.value_and_grad(loss)(model, x)
        optimizer.update(model, gradients)
        return value

    return [run_step(model, optimizer, X) for _ in range(3)]


@pytest.mark.parametrize("jit", [nnx.jit, lambda function: function], ids=["jit", "eager"])
def test_training_matches_explicitly_quantized_model_and_updates_original(jit):
    original, reference = Network(), create_reference()
    losses = train_model(jf.transform(original, RULES), compute_loss, jit)
    assert_leaves_close(losses, train_model(reference, compute_loss, jit))
    assert_leaves_close(get_mutable_state(original), get_mutable_state(reference))


def test_transformed_function_mutates_its_nnx_argument():
    model, reference = Network(), create_reference()
    losses = train_model(model, jf.transform(compute_loss, RULES))
    assert_leaves_close(losses, train_model(reference, compute_loss))
    assert_leaves_close(get_mutable_state(model), get_mutable_state(reference))


def test_transformed_module_keeps_its_class_and_methods():
    original = Network()
    model = jf.transform(original, RULES)
    assert isinstance(model, Network)
    assert_leaves_close(model.encode(X), create_reference().encode(X))
    assert model.get_last_layer() is model.layers[1]
    assert model.layers[1].kernel is original.layers[1].kernel
    assert_leaves_close(original.encode(X), Network().encode(X))


def test_transformed_module_supports_eval_split_merge_and_jit():
    model, reference = jf.transform(Network(), RULES), create_reference()
    model.eval()
    reference.eval()
    graph, state = nnx.split(model)
    expected = reference(X)
    assert_leaves_close(jax.jit(lambda state: nnx.merge(graph, state)(X))(state), expected)
    assert_leaves_close(jax.jit(lambda x: model(x))(X), expected)
    assert_leaves_close(jax.jit(lambda model: model(X))(model), expected)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_sown_values_are_stored_on_module():
    model, reference = jf.transform(Network(), RULES), create_reference()
    assert_leaves_close(model(X, sow_hidden=True), reference(X, sow_hidden=True))
    assert_leaves_close(model.hidden, reference.hidden)
    assert_leaves_close(model(X), reference(X))


def test_matmul_names_are_weight_paths():
    names = [row.name for row in jf.audit(jf.transform(Network(), RULES), X)]
    assert names == ["layers/0/kernel", "layers/1/kernel", "head/kernel"]


def test_each_call_draws_new_rounding_key():
    def compute_two_gradients(rngs):
        model = jf.transform(nnx.Linear(40, 8, rngs=nnx.Rngs(0)), "mxfp4", rngs=rngs)
        compute_gradient = nnx.jit(nnx.grad(compute_loss))
        return [compute_gradient(model, X)["kernel"][...] for _ in range(2)]

    first, second = compute_two_gradients(nnx.Rngs(rounding=0))
    assert jnp.abs(second - first).max() > 0
    assert_leaves_close(compute_two_gradients(nnx.Rngs(rounding=0)), [first, second])
    assert jnp.abs(compute_two_gradients(nnx.Rngs(1))[0] - first).max() > 0
    with pytest.raises(ValueError, match=r"needs a key: .*rngs= to transform"):
        compute_two_gradients(None)


def test_jitted_function_can_close_over_module_with_rounding_stream():
    linear = nnx.Linear(40, 8, use_bias=False, rngs=nnx.Rngs(0))
    model = jf.transform(linear, "fp8", rngs=nnx.Rngs(0))
    assert_leaves_close(jax.jit(lambda x: model(x))(X), jf.matmul(X, linear.kernel[...], "fp8"))


def test_scanned_stack_and_shared_layer_are_quantized():
    class ScannedNetwork(nnx.Module):
        def __init__(self, dot_general=jax.lax.dot_general):
            def create_layer(key):
                return nnx.Linear(40, 40, dot_general=dot_general, rngs=nnx.Rngs(key))

            self.stack = nnx.vmap(create_layer)(jax.random.split(KEY, 3))
            self.first = self.last = create_layer(0)

        def __call__(self, x):
            apply_layer = nnx.remat(lambda hidden, layer: jnp.tanh(layer(hidden)))
            apply_stack = nnx.scan(apply_layer, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
            return self.last(apply_stack(self.first(x), self.stack))

    run_step = nnx.jit(nnx.value_and_grad(compute_loss))
    assert_leaves_close(
        run_step(jf.transform(ScannedNetwork(), RECIPE), X),
        run_step(ScannedNetwork(quantized_dot_general), X),
    )


def test_transformed_module_can_be_submodule():
    linear = nnx.Linear(40, 8, use_bias=False, rngs=nnx.Rngs(0))
    parent = nnx.Sequential(jf.transform(linear, RECIPE), jnp.tanh)
    expected = jnp.tanh(jf.matmul(X, linear.kernel[...], RECIPE))
    assert_leaves_close(nnx.jit(lambda model: model(X))(parent), expected)


def test_parameter_can_be_python_scalar():
    class ScaledLinear(nnx.Module):
        def __init__(self):
            self.kernel, self.gain = nnx.Param(np.ones((2, 2), np.float32)), nnx.Param(3.0)

        def __call__(self, x):
            return x @ self.kernel.get_value() * self.gain.get_value()

    assert jf.transform(ScaledLinear(), "af8")(np.float32([[1.1, 1]])).tolist() == [[6, 6]]


def test_submodules_are_quantized_under_their_names_in_model():
    model, reference = jf.transform(Network(), RULES), create_reference()
    for layer, reference_layer in zip(model.layers, reference.layers, strict=True):
        assert_leaves_close(layer(X), reference_layer(X))
    assert_leaves_close(model.head(X), reference.head(X))
    assert [row.name for row in jf.audit(model.layers[1], X)] == ["layers/1/kernel"]
    run_step = nnx.jit(nnx.value_and_grad(compute_loss))
    assert_leaves_close(run_step(model.layers[0], X), run_step(reference.layers[0], X))


def test_submodule_raises_for_misspelled_rule_and_for_missing_key():
    with pytest.raises(ValueError, match="matches no matmul"):
        jf.transform(Network(), {"haed/*": None, "*": RECIPE}).head(X)
    model = jf.transform(Network(), "mxfp4", rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="Its submodules have no keys"):
        nnx.grad(lambda model: model.head(X).sum())(model)


def test_submodule_that_is_added_or_moved_gets_rule_of_its_path():
    model = jf.transform(Network(), {"layers/0/*": None, "*": RECIPE})
    reference, new_layer = create_reference(), nnx.Linear(40, 40, use_bias=False, rngs=nnx.Rngs(1))
    model.layers.insert(0, new_layer)
    assert_leaves_close(model.layers[0](X), new_layer(X))
    assert_leaves_close(model.layers[1](X), reference.layers[0](X))
    model.head = new_layer
    replaced = nnx.recursive_map(lambda path, node: new_layer if path == ("norm",) else node, model)
    for layer in (model.head, replaced.norm):
        assert_leaves_close(layer(X), jf.matmul(X, new_layer.kernel[...], RECIPE))
    assert type(new_layer) is nnx.Linear
    model.tied_layer = model.layers[0]
    assert_leaves_close(model.tied_layer(X), new_layer(X))


def test_methods_see_original_classes():
    class TypeDispatch(nnx.Sequential):
        def __call__(self, x):
            return [layer(x) for layer in self.layers if type(layer) is nnx.Linear]

    model = jf.transform(TypeDispatch(nnx.Linear(40, 8, rngs=nnx.Rngs(0))), RECIPE)
    assert len(model(X)) == 1


def test_nested_transformed_module_keeps_its_recipe():
    first, second = (nnx.Linear(40, 40, use_bias=False, rngs=nnx.Rngs(seed)) for seed in (0, 1))
    parent = nnx.Sequential(jf.transform(first, "bf16"), second)
    model = jf.transform(parent, {"layers/0/*": None, "*": RECIPE})
    hidden = jf.matmul(X, first.kernel[...], "bf16")
    assert_leaves_close(model.layers[0](X), hidden)
    assert_leaves_close(model(X), jf.matmul(hidden, second.kernel[...], RECIPE))
    with pytest.raises(NotImplementedError, match="already has a recipe"):
        jf.transform(parent, RECIPE)(X)


@pytest.mark.parametrize(
    "clone",
    [
        pytest.param(copy.copy, id="copy"),
        pytest.param(copy.deepcopy, id="deepcopy"),
        pytest.param(nnx.clone, id="clone"),
        pytest.param(jax.jit(lambda model: model), id="jax_jit"),
        pytest.param(lambda model: pickle.loads(pickle.dumps(model)), id="pickle"),
        pytest.param(
            lambda model: nnx.merge(*pickle.loads(pickle.dumps(nnx.split(model)))), id="graphdef"
        ),
    ],
)
def test_copy_of_module_is_quantized(clone):
    linear = nnx.Linear(40, 8, use_bias=False, rngs=nnx.Rngs(0))
    model = clone(jf.transform(nnx.Sequential(linear), RECIPE, rngs=nnx.Rngs(0)))
    expected = jf.matmul(X, linear.kernel[...], RECIPE)
    assert_leaves_close([model(X), model.layers[0](X)], [expected] * 2)
    assert model.rounding_stream.count[...] == 1


def test_tabulate_and_display_list_submodules_and_change_no_class(capsys):
    original, expected = Network(), Network().encode(X)
    model = jf.transform(original, RULES, rngs=nnx.Rngs(0))
    assert "layers/1" in nnx.tabulate(model, X, console_kwargs={"width": 200})
    nnx.display(model)
    assert "TransformedLinear" in capsys.readouterr().out
    assert_leaves_close(original.encode(X), expected)
    assert_leaves_close(model.encode(X), create_reference().encode(X))


def test_mode_of_transformed_module_is_its_own():
    original = nnx.MultiHeadAttention(2, 40, dropout_rate=0.5, decode=False, rngs=nnx.Rngs(0))
    model = jf.transform(original, RECIPE)
    run = nnx.jit(lambda model: model(X[None]))
    is_deterministic = lambda model: bool((run(model) == run(model)).all())
    model.train()
    original.eval()
    assert not is_deterministic(model)
    assert is_deterministic(nnx.view(model, deterministic=True))
    model.eval()
    assert is_deterministic(model)


@pytest.mark.parametrize("jit", [jax.jit, nnx.jit], ids=["jax_jit", "nnx_jit"])
def test_documented_checkpoint_has_trained_weights(jit, tmp_path):
    create_linear = lambda: nnx.Linear(40, 1, use_bias=False, rngs=nnx.Rngs(0))

    @jit
    def run_step(model):
        model.kernel[...] -= nnx.grad(lambda model: model(X).sum())(model)["kernel"][...]
        return model

    model = run_step(jf.transform(create_linear(), "fp32", rngs=nnx.Rngs(0)))
    path, restored = tmp_path / "model.safetensors", create_linear()
    jf.save(path, nnx.state(model, nnx.Not(nnx.PathContains("rounding_stream"))))
    nnx.update(restored, jf.load(path, like=nnx.state(restored)))
    assert_leaves_close(restored.kernel[...], create_linear().kernel[...] - X.sum(0)[:, None])


def test_split_and_merge_advance_key_or_raise():
    model = jf.transform(nnx.Linear(40, 8, rngs=nnx.Rngs(0)), "mxfp4", rngs=nnx.Rngs(0))
    graph, params, rest = nnx.split(model, nnx.Param, ...)

    def compute_loss_and_state(params, rest):
        model = nnx.merge(graph, params, rest, copy=True)
        return compute_loss(model, X), nnx.state(model, nnx.Not(nnx.Param))

    compute_gradient = jax.grad(compute_loss_and_state, has_aux=True)
    with pytest.raises(ValueError, match="needs a key"):
        jax.jit(lambda params: compute_gradient(params, rest))(params)
    first, rest = jax.jit(compute_gradient)(params, rest)
    second, rest = compute_gradient(params, rest)
    assert rest["rounding_stream"]["count"][...] == 2
    assert jnp.abs(first["kernel"][...] - second["kernel"][...]).max() > 1e-3
