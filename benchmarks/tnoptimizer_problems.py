"""The problems that `tnoptimizer.py` times. Each takes an optimiser class and its options."""

import functools

import ising
import numpy as np
import quimb
import quimb.tensor as qtn
from autoray import do

DEFAULTS = {"autodiff_backend": "jax", "progbar": False}


def trimmed(cls, qubits, **options):
    """The Ising problem, with each term's light cone cut off from the qubits that it does not touch.

    quimb's cone takes in every qubit's starting state, so the usual loss grows with the square of the size.
    """
    circuit, ops = ising.ansatz(qubits, 2), ising.hamiltonian(qubits)
    state, terms = circuit.psi, []
    for site in range(qubits):
        state["PSI0", f"I{site}"].add_tag(f"START{site}")
    for where in ops:
        cone = [tag for tag in circuit.get_reverse_lightcone_tags(where) if tag != "PSI0"]
        sites = {site for tag in cone for site in circuit.gates[int(tag.removeprefix("GATE_"))].qubits}
        cone += [f"START{site}" for site in sites]
        terms.append(functools.partial(ising.term_energy, where=where, cone=cone, optimize="greedy"))
    return cls(state, terms, tags=["U3"], loss_constants={"ops": ops}, **DEFAULTS | options)


def cut_weight(state, zz, *, edge, cone):
    inside = state.select(cone, "any")
    return do("real", (inside.gate(zz, edge) | inside.H).contract(all, optimize="greedy"))


def qaoa(cls, qubits=8, rounds=2, **options):
    """MaxCut on a Moebius ladder, with one term for each edge and two shared angles for each round."""
    edges = [(site, (site + 1) % qubits) for site in range(qubits)]
    edges += [(site, site + qubits // 2) for site in range(qubits // 2)]
    circuit = qtn.Circuit(qubits, gate_opts={"contract": False})
    for site in range(qubits):
        circuit.h(site)
    angles = np.random.default_rng(1).uniform(0.1, 1.0, (rounds, 2))
    for layer, (gamma, beta) in enumerate(angles):
        for edge in edges:
            circuit.apply_gate("RZZ", gamma, *edge, parametrize=True, tags=f"GAMMA{layer}")
        for site in range(qubits):
            circuit.apply_gate("RX", beta, site, parametrize=True, tags=f"BETA{layer}")
    terms = [functools.partial(cut_weight, edge=e, cone=circuit.get_reverse_lightcone_tags(e)) for e in edges]
    tags = [f"{name}{layer}" for layer in range(rounds) for name in ("GAMMA", "BETA")]
    constants = {"zz": quimb.pauli("Z") & quimb.pauli("Z")}
    return cls(
        circuit.psi, terms, tags=tags, shared_tags=tags, loss_constants=constants, **DEFAULTS | options
    )


def bond_energy(state, coupling, *, bond):
    bra = state.H
    energy = (state.gate(coupling, bond) | bra).contract(all, optimize="greedy")
    return energy / (state | bra).contract(all, optimize="greedy")


def peps(cls, side=3, bond_dim=3, **options):
    """The Heisenberg model on a square lattice, contracted exactly, with one term for each bond."""
    state = qtn.PEPS.rand(side, side, bond_dim, seed=1, dtype="float32")
    terms = [functools.partial(bond_energy, bond=bond) for bond in state.gen_bond_coos()]
    constants = {"coupling": np.asarray(quimb.ham_heis(2).real, "float32")}
    return cls(state, terms, loss_constants=constants, **DEFAULTS | options)


def chain_energy(state, hamiltonian):
    bra, operator, ket = qtn.tensor_network_align(state.H, hamiltonian, state)
    energy = (bra | operator | ket).contract(all, optimize="greedy")
    return energy / (state.H | state).contract(all, optimize="greedy")


def mps(cls, sites=32, bond_dim=16, **options):
    """The Heisenberg chain as one loss, which leaves no work to share between terms."""
    state = qtn.MPS_rand_state(sites, bond_dim, seed=1, dtype="float32")
    constants = {"hamiltonian": qtn.MPO_ham_heis(sites).astype("float32")}
    return cls(state, chain_energy, loss_constants=constants, **DEFAULTS | options)


def boundary_energy(state, terms):
    return state.compute_local_expectation(
        terms, max_bond=8, cutoff=0.0, normalized=True, contract_optimize="greedy"
    )


def boundary(cls, side=4, **options):
    """The Heisenberg model by boundary contraction, which truncates by QR and SVD."""
    state = qtn.PEPS.rand(side, side, 2, seed=1, dtype="float32")
    terms = dict.fromkeys(state.gen_bond_coos(), np.asarray(quimb.ham_heis(2).real, "float32"))
    return cls(state, boundary_energy, loss_constants={"terms": terms}, **DEFAULTS | options)


def exact_energy(state, terms):
    return state.compute_local_expectation_exact(terms, normalized=True, optimize="greedy")


def fermionic(cls, **options):
    """The Hubbard model on a 2 by 3 lattice, with block-sparse fermionic tensors."""
    import symmray

    state = symmray.PEPS_fermionic_rand("Z2", 2, 3, bond_dim=4, phys_dim=4, seed=1, dtype="float32")
    terms = symmray.ham_fermi_hubbard_from_edges("Z2", edges=list(state.gen_bond_coos()), U=8.0, mu=4.0)
    for term in terms.values():
        term.apply_to_arrays(lambda block: block.astype("float32"))
    return cls(state, exact_energy, loss_constants={"terms": terms}, **DEFAULTS | options)


def negative_overlap(state, *, target):
    return -abs((state.H | target).contract(all, optimize="greedy"))


def heavy(cls, **options):
    """One MPS against eight larger ones: a step long enough to be worth sharing out."""
    state, *targets = (
        qtn.MPS_rand_state(32, 128 if seed else 32, seed=seed, dtype="complex64") for seed in range(9)
    )
    return cls(state, [functools.partial(negative_overlap, target=t) for t in targets], **DEFAULTS | options)


def swept_energy(state, hamiltonian):
    bra, operator, ket = qtn.tensor_network_align(state.H, hamiltonian, state)
    sites = slice(0, state.L)
    return ((bra | operator | ket) ^ sites) / ((state.H | state) ^ sites)


def large_mps(cls, **options):
    """The Heisenberg chain at a bond of 96, where matrix products are nearly all of a step."""
    constants = {"hamiltonian": qtn.MPO_ham_heis(40)}
    return cls(qtn.MPS_rand_state(40, 96, seed=1), swept_energy, None, constants, **DEFAULTS | options)


def large_boundary_energy(state, terms):
    return state.compute_local_expectation(terms, max_bond=18, cutoff=0.0, normalized=True)


def large_peps(cls, **options):
    constants = {"terms": qtn.ham_2d_heis(5, 5).terms}
    return cls(qtn.PEPS.rand(5, 5, 3, seed=1), large_boundary_energy, None, constants, **DEFAULTS | options)


def cone_energy(state, terms):
    cones = {where: state.select(list(map(state.site_tag, where)), "any") for where in terms}
    return sum(
        (cone.gate(terms[where], where) & cone.H).contract(all, optimize="greedy")
        for where, cone in cones.items()
    )


def mera(cls, sites=32, method="exp", **options):
    """The Heisenberg ring on a MERA of bond 4, whose tensors are made isometric at each step."""
    state, random = qtn.MERA.rand(sites, max_bond=4, dtype="float64"), np.random.default_rng(1)
    for tensor in state:  # MERA.rand ignores a seed
        tensor.modify(data=0.3 * random.normal(size=tensor.shape), left_inds=tensor.left_inds)
    terms = {(site, (site + 1) % sites): np.array(quimb.ham_heis(2).real) for site in range(sites)}
    isometric = functools.partial(qtn.MERA.isometrize, method=method)
    return cls(state, cone_energy, isometric, {"terms": terms}, **DEFAULTS | options)


PROBLEMS = {
    f"ising-{qubits}x{depth}": functools.partial(ising.optimizer, qubits=qubits, depth=depth)
    for qubits, depth in [(16, 2), (64, 2), (256, 2), (10, 3)]
}
PROBLEMS |= {f"trimmed-{qubits}x2": functools.partial(trimmed, qubits=qubits) for qubits in (16, 256)}
PROBLEMS |= {problem.__name__: problem for problem in (qaoa, peps, mps, boundary, fermionic, heavy)}
PROBLEMS |= {"mps-96": large_mps, "peps-5x5": large_peps, "mera-32": mera}
