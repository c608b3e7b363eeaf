"""Run optax transformations, some of which need implicit dtype promotion."""

import jax
import optax


def set_dtype_promotion(optimizer, mode):
    """Return `optimizer`, with its `init` and `update` under the dtype promotion `mode`."""
    optimizer = optax.with_extra_args_support(optimizer)

    def init(params):
        with jax.numpy_dtype_promotion(mode):
            return optimizer.init(params)

    def update(*args, **kwargs):
        with jax.numpy_dtype_promotion(mode):
            return optimizer.update(*args, **kwargs)

    return optax.GradientTransformationExtraArgs(init, update)


def allow_dtype_promotion(optimizer):
    """Exempt `optimizer` from strict promotion: optax mixes integer step counts with floats."""
    return set_dtype_promotion(optimizer, "standard")


def compute_trajectory(optimizer, params, gradients):
    """Return the parameters after each step, for gradients that are stacked along a first axis."""

    def run_step(carry, gradient):
        params, state = carry
        updates, state = optimizer.update(gradient, state, params)
        with jax.numpy_dtype_promotion("standard"):  # It adds float32 updates to any parameter.
            params = optax.apply_updates(params, updates)
        return (params, state), params

    return jax.lax.scan(run_step, (params, optimizer.init(params)), gradients)[1]
