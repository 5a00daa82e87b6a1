"""The route that simulates a state vector, and differentiates it by the adjoint method.

    simulation      some terms on one vector: what the rest of the package calls
      schedule      plans a `Schedule`: cliffords -> fusion -> gate_passes and string_passes (memory_layout)
      statevector   runs it on two `buffer`s, by `calls` of the `kernels`, or by `wide_operators`
      fixed_states  makes an entangled initial state, or a fit's target
    costs           what all that will take, for the choice of route

The *costate* is the Hamiltonian times the state, or a fit's target. The gates are taken back from both
vectors, last first, and the overlap of the two at a gate gives the derivative by that gate's entries.
"""
