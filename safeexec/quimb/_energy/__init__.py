"""The energy of a state, for both optimisers and within any loss.

                  +-> mps_energy ------------------------------+-> operation (JAX primitives)
    expectation --+-> state -> circuit_energies -> routes -----+
                          +--> traced (autoray) -> routes

`routes` chooses between state vectors and contractions. `evaluation` runs them for a whole loss.
"""
