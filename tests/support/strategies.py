"""Hypothesis strategies for recipes from which a user's script, and its function, can be built."""

import dataclasses

import jax
import numpy as np
from hypothesis import strategies as st

# Each of these is told apart from the others by value or by type.
constants = st.sampled_from([0, 1, 2, 1.0, 2.0, 0.5, -0.0, 0.0, True])
leaves = st.sampled_from(["x", "y", "captured", "GLOBAL", "default", "n", "TABLE[1]"]) | constants.map(repr)


def _grow(inner):
    unary = st.tuples(st.sampled_from(["jnp.sin", "jnp.cos", "jnp.tanh", "helper", "inner_jit"]), inner)
    binary = st.tuples(inner, st.sampled_from("+-*"), inner)
    # Starting from `x` keeps Python from folding two different texts into one constant.
    return unary.map(lambda u: f"{u[0]}(x * {u[1]})") | binary.map(lambda b: f"(x * {b[0]} {b[1]} {b[2]})")


expressions = st.recursive(leaves, _grow, max_leaves=4)
PACKINGS = {
    "tuple": ("x, y = tree", lambda x, y: (x, y)),
    "dict": ("x, y = tree['x'], tree['y'][0]", lambda x, y: {"x": x, "y": [y, None]}),
    "class": ("x, y = tree.x, tree.y", None),
}
TRANSFORMS = {
    "jit": "jax.jit(f, static_argnums=1)",
    "checkpoint": "jax.checkpoint(f, static_argnums=(1,))",
    "vmap": "(lambda g: lambda t, n: jax.vmap(g, (0, None))(jax.tree.map(lambda a: a[None], t), n)[0])(f)",
    "grad": "(lambda g: lambda t, n: sum(jax.tree.leaves(g(t, n))).sum())(jax.grad(f))",
    "partial": "functools.partial(f)",
}
SCRIPT = """
import dataclasses, functools, jax, jax.numpy as jnp, numpy as np

GLOBAL, TABLE = {global_value!r}, np.float32([3, {entry!r}])

@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Pair:
    x: object
    y: object

def helper(x):
    return x + {helper_constant!r}

inner_jit = jax.jit(lambda x: helper(x) * x)

def make(captured):
    def f(tree, n, default={default!r}):
        {unpack}
        return jnp.sum(x * {expression} + captured + GLOBAL + TABLE[1] + helper(y)).real
    return f

f = make({captured!r})
"""


@dataclasses.dataclass(frozen=True)
class Recipe:
    expression: str
    # Kept as text, so that 1, 1.0 and True make three recipes.
    values: tuple[str, ...]
    entry: float
    packing: str
    transforms: tuple[str, ...]

    def build(self, dtype="float32", file="script.py", padding=0):
        """The function, jitted last, and arguments for it."""
        names = ("global_value", "helper_constant", "default", "captured")
        values = dict(zip(names, map(eval, self.values), strict=True))
        unpack, pack = PACKINGS[self.packing]
        source = SCRIPT.format(unpack=unpack, expression=self.expression, entry=self.entry, **values)
        source += "".join(f"f = {TRANSFORMS[name]}\n" for name in (*self.transforms, "jit"))
        scope = {"__name__": "__main__"}
        exec(compile("\n" * padding + source, file, "exec"), scope)
        x, y = (np.array(numbers).astype(jax.numpy.dtype(dtype)) for numbers in ([0.5, -1.0], [0.25, 2.0]))
        return scope["f"], ((pack or scope["Pair"])(x, y), 2)


FIELDS = {
    "expression": expressions,
    "values": st.tuples(*[constants.map(repr)] * 4),
    "entry": st.sampled_from([0.0, 1.0, 1.5]),
    "packing": st.sampled_from(list(PACKINGS)),
    "transforms": st.lists(st.sampled_from(list(TRANSFORMS)), max_size=3).map(tuple),
}
recipes = st.builds(Recipe, **FIELDS)
dtypes = st.sampled_from(["float32", "float64", "float16", "bfloat16"])


@st.composite
def near_twins(draw):
    """Two recipes that differ in one field."""
    recipe, field = draw(recipes), draw(st.sampled_from(list(FIELDS)))
    other = draw(FIELDS[field].filter(lambda value: value != getattr(recipe, field)))
    return recipe, dataclasses.replace(recipe, **{field: other})
