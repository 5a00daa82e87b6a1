"""The energy of a state, for both optimisers and within any loss.

                  +-> mps_energy
    expectation --+-> traced_state -> circuit_energies -> routes
                          +---------> traced (autoray) -> routes

`mps_energy` and `circuit_energies` are what the JAX primitives of `operation` run.
`routes` chooses between state vectors and contractions. `evaluation` runs them for a whole loss.
"""
