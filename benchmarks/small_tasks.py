"""Tasks that take well under a millisecond, as a sampler or an evolution strategy submits them."""

import jax
import jax.numpy as jnp

SHAPES = {"w1": (8, 32), "b1": (32,), "w2": (32, 8), "b2": (8,)}


def likelihood(x):
    return -0.5 * float(x @ x)


@jax.jit
def _rollout(weights, key):
    def step(state, noise):
        action = jnp.tanh(state @ weights["w1"] + weights["b1"]) @ weights["w2"] + weights["b2"]
        return 0.9 * state + action + noise, jnp.sum(state**2)

    _, costs = jax.lax.scan(step, jnp.ones(8), 0.1 * jax.random.normal(key, (100, 8)))
    return costs.mean()


def episode(weights, key):
    """The mean cost of 100 steps of a noisy system under a small policy."""
    return _rollout(weights, key)


def population(size):
    keys = list(jax.random.split(jax.random.key(0), size))
    members = [{name: 0.1 * jax.random.normal(key, shape) for name, shape in SHAPES.items()} for key in keys]
    return members, keys
