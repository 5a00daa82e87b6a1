"""What a Hamiltonian means: any form in, Hermitian terms on numbered qubits out."""
