"""A jit sees what its task has changed, although a worker keeps jits and their traces from task to task.

From the top down:

    guard         during a call: notices a change to what a trace has read, and has JAX trace again
    given_code    the code that traces have run although no jit has captured it
    watches       what must stay the same in one call
    reads         which objects a trace may read, as ways that each task follows to its own
    search        finding those, once for each function
    twins         the objects of which a jit that came by value has a copy of its own
    object_uses   what a call does with the objects that it is given, as far as its bytecode shows
    paths         the ways from a jit to what it has captured
"""
