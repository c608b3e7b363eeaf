"""Every kind of member of a transformed NNX module is quantized, or raises."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jfloat as jf
from tests.transforms.helpers import KEY, RECIPE, assert_leaves_close

X = jax.random.normal(KEY, (6, 40))


class Projection(nnx.Module):
    """It has every kind of member. Its own matmul is in none of its submodules."""

    def __init__(self):
        rngs = nnx.Rngs(0)
        self.w, self.inputs = nnx.Param(rngs.normal((40, 8))), nnx.Variable(X)
        self.heads = nnx.Dict(first=nnx.Linear(40, 8, use_bias=False, rngs=rngs))

    def __call__(self, x):
        return x @ self.w[...]

    def __getitem__(self, row_count):
        return self(X)[:row_count]

    def __rmatmul__(self, x):
        return self(x)

    def __iter__(self):
        yield from self.heads.values()

    def train(self, x):
        return self(x)

    @property
    def features(self):
        return self(self.inputs[...])

    @functools.cached_property
    def cached_features(self):
        return self.features

    @property
    def first_weight(self):
        return float(self.w[0, 0])

    @property
    def first_feature(self):
        return float(self.features[0, 0])

    def iterate_features(self, x):
        yield x
        yield x
        yield x @ self.w[...]

    def map_features(self, x):
        return map(self, [x])

    def create_projection(self):
        return {"project": lambda x: x @ self.w[...], "scale": lambda x: x * self.w[0, 0]}

    def create_partial(self):
        return functools.partial(Projection.__call__, self)

    def project_with_closure(self, x):
        return self(x), lambda: self(x)

    def project_with_bound_method(self, x):
        return self(x), self.train

    def create_caller(self):
        return Caller(self.w)

    def create_layer(self):
        return nnx.Linear(40, 8, rngs=nnx.Rngs(0))

    def iterate_new_layers(self):
        yield self.create_layer()

    def project_elementwise(self, x):
        return (x[..., None] * self.w[...][None]).sum(-2)

    def project_on_host(self, x):
        return jax.pure_callback(np.matmul, jax.ShapeDtypeStruct((6, 8), x.dtype), x, self.w[...])


class Caller:
    """A callable object that is not a module."""

    def __init__(self, weight):
        self.weight = weight

    def __call__(self, x):
        return x @ self.weight[...]


@pytest.mark.parametrize(
    "compute",
    [
        pytest.param(lambda model: model.features, id="property"),
        pytest.param(lambda model: model.cached_features, id="cached_property"),
        pytest.param(lambda model: model[6], id="getitem"),
        pytest.param(lambda model: model.__rmatmul__(X), id="operator"),
        pytest.param(lambda model: model.train(X), id="override_of_flax_method"),
        pytest.param(lambda model: type(model).__call__(model, X), id="unbound"),
    ],
)
def test_property_and_special_method_are_quantized(compute):
    original = Projection()
    expected = jf.matmul(X, original.w[...], RECIPE)
    assert_leaves_close(compute(jf.transform(original, RECIPE)), expected)


@pytest.mark.parametrize(
    "compute",
    [
        pytest.param(lambda model: list(model.iterate_features(X)), id="generator"),
        pytest.param(lambda model: list(model.map_features(X)), id="map"),
        pytest.param(lambda model: model.create_projection()["project"](X), id="closure"),
        pytest.param(lambda model: model.create_partial()(X), id="partial"),
        pytest.param(lambda model: model.project_with_closure(X), id="array_and_closure"),
        pytest.param(lambda model: model.create_caller()(X), id="callable_object"),
        pytest.param(lambda model: model.create_layer()(X), id="new_module"),
        pytest.param(lambda model: list(model.iterate_new_layers()), id="yielded_module"),
    ],
)
def test_matmul_in_returned_generator_or_closure_raises(compute):
    with pytest.raises(TypeError, match=r"Projection\.\w+ returns a .* would run unquantized"):
        compute(jf.transform(Projection(), RECIPE))


def test_method_with_matmul_raises_if_it_returns_bound_method():
    with pytest.raises(TypeError, match="cannot return the bound method train"):
        jf.transform(Projection(), RECIPE).project_with_bound_method(X)


@pytest.mark.parametrize("name", ["project_elementwise", "project_on_host"])
def test_method_raises_for_contraction_that_cannot_be_quantized(name):
    with pytest.raises(NotImplementedError, match="the matmul 'w' cannot be quantized"):
        getattr(jf.transform(Projection(), RECIPE), name)(X)
    unquantized = jf.transform(Projection(), {"w": None, "*": RECIPE})
    assert_leaves_close(getattr(unquantized, name)(X), Projection()(X))


def test_members_without_matmul_run_on_module():
    original = Projection()
    model = jf.transform(original, RECIPE, rngs=nnx.Rngs(0))
    assert list(model) == [model.heads["first"]]
    assert list(model.heads) == ["first"]
    assert model.first_weight == original.w[0, 0]
    assert_leaves_close(model.create_projection()["scale"](X), X * original.w[0, 0])
    assert model.rounding_stream.count[...] == 0
    with pytest.raises(jax.errors.ConcretizationTypeError):
        _ = model.first_feature
    with pytest.raises(TypeError, match="would exhaust its iterator argument"):
        model.train(iter(X))


def test_layer_in_plain_list_or_without_module_base_is_quantized():
    class PytreeLayer(nnx.Pytree):
        def __init__(self):
            self.kernel = nnx.Param(X.T)

        def __call__(self, x):
            return x @ self.kernel[...]

    original = Projection()
    original.layers = nnx.data([PytreeLayer()])
    model = jf.transform(original, RECIPE)
    model.layers.append(PytreeLayer())
    assert_leaves_close([layer(X) for layer in model.layers], [jf.matmul(X, X.T, RECIPE)] * 2)


def test_stored_closure_over_original_raises_if_it_has_matmul():
    original = Projection()
    original.project, original.bound = (lambda x: original(x)), original.__call__
    original.get_width = lambda: original.w.shape[1]
    original.default, original.caller = (lambda x, f=original: f(x)), Caller(original.w)
    original.nested = {"functions": [original.project, jnp.tanh]}
    model = jf.transform(original, RECIPE)
    assert model.get_width() == 8
    nested, activation = model.nested["functions"]
    assert activation is jnp.tanh
    for function in (model.project, model.bound, model.default, model.caller, nested):
        with pytest.raises(TypeError, match="refers to the original module"):
            function(X)
