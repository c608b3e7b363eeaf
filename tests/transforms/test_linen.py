import copy
import functools
import pickle

import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn

import jfloat as jf
from tests.transforms import helpers
from tests.transforms.helpers import KEY, RECIPE, assert_trees_equal, quantized_dot_general

X = jax.random.normal(KEY, (6, 40))

assert_trees_close = functools.partial(helpers.assert_trees_close, rtol=1e-7)


class Block(nn.Module):
    dot_general: object = None

    @nn.compact
    def __call__(self, x, _=None):
        return nn.relu(nn.Dense(40, dot_general=self.dot_general)(x)), None


class Network(nn.Module):
    dot_general: object = None

    def setup(self):
        partitioned_init = nn.with_partitioning(nn.initializers.lecun_normal(), (None, None))
        self.first = nn.Dense(40, dot_general=self.dot_general, kernel_init=partitioned_init)
        self.norm, self.dropout = nn.BatchNorm(), nn.Dropout(0.5)
        options = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}, "length": 2}
        self.blocks = nn.scan(nn.remat(Block), **options)(self.dot_general)
        self.head = nn.Dense(3)

    def encode(self, x):
        return self.first(x)

    def __call__(self, x, is_training=False):
        x = self.dropout(self.norm(self.encode(x), not is_training), not is_training)
        return self.head(self.blocks(x, None)[0])


VARIABLES = Network().init(KEY, X)
TRANSFORMED = jf.transform(Network(), {"head/*": None, "*": RECIPE})
REFERENCE = Network(quantized_dot_general)


def test_init_returns_original_variables():
    assert_trees_close(TRANSFORMED.init(KEY, X), VARIABLES)


def test_training_step_matches_explicitly_quantized_model():
    def run_step(model):
        def compute_loss(params):
            variables = {**VARIABLES, "params": params}
            y, state = model.apply(
                variables, X, is_training=True, rngs={"dropout": KEY}, mutable="batch_stats"
            )
            return (y**2).sum(), state

        return jax.jit(jax.value_and_grad(compute_loss, has_aux=True))(VARIABLES["params"])

    assert_trees_close(run_step(TRANSFORMED), run_step(REFERENCE))


def test_matmul_names_are_weight_paths():
    names = [row.name for row in jf.audit(TRANSFORMED, VARIABLES, X)]
    assert names == ["first/kernel", "blocks/Dense_0/kernel", "head/kernel"]


@pytest.mark.parametrize("method", ["encode", Network.encode], ids=["name", "function"])
def test_method_other_than_call_is_quantized(method):
    expected = REFERENCE.apply(VARIABLES, X, method="encode")
    assert_trees_close(TRANSFORMED.apply(VARIABLES, X, method=method), expected)


def test_apply_supports_jit():
    assert_trees_close(jax.jit(TRANSFORMED.apply)(VARIABLES, X), REFERENCE.apply(VARIABLES, X))


def test_rounding_key_is_read_from_rngs():
    model = jf.transform(nn.Dense(8), "fp8")
    variables = model.init(KEY, X)

    def compute_gradient(**options):
        loss = lambda variables: jnp.sin(model.apply(variables, X, **options)).sum()
        return jax.grad(loss)(variables)["params"]["kernel"]

    gradient, same_key_gradient, other_key_gradient = (
        compute_gradient(rngs={"rounding": jax.random.key(seed)}) for seed in (0, 0, 1)
    )
    assert_trees_equal(same_key_gradient, gradient)
    assert jnp.abs(other_key_gradient - gradient).max() > 0
    with pytest.raises(ValueError, match=r"needs a key: .*rngs=\{'rounding': key\}"):
        compute_gradient()


def test_attention_has_four_weights_and_two_weightless_matmuls():
    model = jf.transform(nn.MultiHeadDotProductAttention(4), "fp8")
    rows = jf.audit(model, model.init(KEY, X[None]), X[None])
    assert [row.name for row in rows if row.recipe] == [
        f"{name}/kernel" for name in ("query", "key", "value", "out")
    ]
    assert [row.reason for row in rows if not row.recipe] == ["no weight"] * 2


def test_bind_and_direct_call_raise_instead_of_running_unquantized():
    with pytest.raises(AttributeError, match="has only init and apply; got 'bind'"):
        TRANSFORMED.bind(VARIABLES)
    with pytest.raises(TypeError, match="runs through apply"):
        TRANSFORMED(X)


@pytest.mark.parametrize("glob", ["@typo", "*/scale"])
def test_method_rejects_rule_that_matches_no_matmul_in_model(glob):
    with pytest.raises(ValueError, match="matches no matmul"):
        jf.transform(Network(), {glob: "fp8", "*": None}).apply(VARIABLES, X, method="encode")


def test_projection_of_learned_queries_is_quantized():
    class AttentionPool(nn.Module):
        @nn.compact
        def __call__(self, x):
            queries = self.param("queries", nn.initializers.ones, (3, x.shape[-1]))
            return nn.MultiHeadDotProductAttention(2, qkv_features=8, name="pool")(queries, x)

    rows = jf.audit(jf.transform(AttentionPool(), "fp8"), AttentionPool().init(KEY, X), X)
    assert (rows[0].name, rows[0].recipe.name) == ("pool/query/kernel", "fp8")


def test_apply_returns_updated_mutable_collections():
    class NormalizedDense(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.BatchNorm(use_running_average=False, momentum=0)(nn.Dense(3)(x))

    model, x = jf.transform(NormalizedDense(), "af8"), jnp.full((2, 1), 1.1)
    variables = jax.tree.map(jnp.ones_like, model.init(KEY, x))
    _, updated = model.apply(variables, x, mutable=["batch_stats"])
    # af8 rounds 1.1 to 1, and the bias adds 1.
    assert updated["batch_stats"]["BatchNorm_0"]["mean"].tolist() == [2, 2, 2]


class Wrapper(nn.Module):
    encoder: nn.Module
    heads: tuple[nn.Module, ...] = ()

    def __call__(self, x):
        return self.encoder(x)

    def create_projection(self):
        return lambda x: self.encoder(x)

    def iterate_features(self, x):
        yield self.encoder(x)

    @nn.nowrap
    def predict(self, x):
        return self.apply(self.init(KEY, x), x)


def test_helper_method_that_calls_apply_is_quantized():
    expected = Wrapper(nn.Dense(8, dot_general=quantized_dot_general)).predict(X)
    assert_trees_close(jf.transform(Wrapper(nn.Dense(8)), RECIPE).predict(X), expected)


def test_method_can_be_attribute_of_transformed_module():
    expected = REFERENCE.apply(VARIABLES, X, method="encode")
    assert_trees_close(TRANSFORMED.apply(VARIABLES, X, method=TRANSFORMED.encode), expected)


def test_submodule_is_quantized_through_method_and_raises_through_its_own_apply():
    original = Wrapper(nn.Dense(8, use_bias=False), (nn.Dense(2),))
    model, variables = jf.transform(original, RECIPE), original.init(KEY, X)
    encoder_variables = {"params": variables["params"]["encoder"]}
    expected = jf.matmul(X, encoder_variables["params"]["kernel"], RECIPE)
    assert_trees_close(model.apply(variables, X, method=lambda m, x: m.encoder(x)), expected)
    assert model.encoder.features == 8
    for run in (model.encoder.apply, model.encoder.bind, model.heads[0].apply):
        with pytest.raises(TypeError, match="would run a transformed Linen module unquantized"):
            run(encoder_variables)
    assert original.encoder.apply(encoder_variables, X).shape == (6, 8)


@pytest.mark.parametrize(
    ("method", "args"), [("create_projection", ()), ("iterate_features", (X,))]
)
def test_method_that_returns_closure_or_generator_raises(method, args):
    model = jf.transform(Wrapper(nn.Dense(8)), RECIPE)
    with pytest.raises(TypeError, match="would run unquantized after the call"):
        model.apply(model.init(KEY, X), *args, method=method)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copied_and_pickled_modules_are_quantized(clone):
    expected = REFERENCE.apply(VARIABLES, X, method="encode")
    assert_trees_close(clone(TRANSFORMED).apply(VARIABLES, X, method="encode"), expected)


def test_tabulate_lists_submodules():
    model = jf.transform(Wrapper(nn.Dense(8)), RECIPE)
    assert "encoder" in model.tabulate(KEY, X)
    assert "encoder" in nn.tabulate(model, KEY)(X)
