"""The energy of a circuit, for both optimisers.

hamiltonian -> terms --+                        +-> simulation (a state vector) --+-> evaluation (native)
                       +-> cones -> routes -----+                                 |
network -> sequence ---+                        +-> contraction (a network) ------+-> traced (autoray)
"""
