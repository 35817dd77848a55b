"""A traced function as a flat list of instructions, which needs no JAX to be stored or run."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import ClosedJaxpr, Literal

IDENTITIES = ("together", "stop_gradient", "copy")
CALLS = {"jit": "jaxpr"} | dict.fromkeys(
    ("closed_call", "eval_jaxpr", "custom_jvp_call"), "call_jaxpr"
)
"""The primitives that only call a function, and the parameter that has it."""


class Instruction(NamedTuple):
    """One of JAX's primitives. Values are known by number."""

    primitive: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    parameters: dict[str, Any]
    last_uses: tuple[int, ...] = ()  # the values that no later instruction reads


class Program(NamedTuple):
    """Its inputs are the values from 0 up."""

    constants: dict[int, np.ndarray]
    instructions: list[Instruction]
    outputs: list[int]

    def only(self, outputs: Sequence[int]) -> "Program":
        """The part of the program that some of its outputs need."""
        needed, kept = set(outputs), []
        for primitive, inputs, results, parameters, _ in reversed(self.instructions):
            if not needed.isdisjoint(results):
                last_uses = tuple(set(inputs) - needed)
                kept.append(Instruction(primitive, inputs, results, parameters, last_uses))
                needed.update(inputs)
        constants = {number: c for number, c in self.constants.items() if number in needed}
        return Program(constants, kept[::-1], list(outputs))


def translate(function: ClosedJaxpr, known: dict[str, Collection[str]]) -> Program:
    """`known` has the primitives that can be run, each with the parameters that it reads.

    Any other primitive raises NotImplementedError.
    """
    writer = _Writer(known, len(function.in_avals))
    outputs = writer.inline(function, range(len(function.in_avals)))
    return Program(writer.constants, writer.instructions, outputs).only(outputs)


class _Writer:
    """It inlines every call, and writes an instruction only once for the same inputs."""

    def __init__(self, known: dict[str, Collection[str]], inputs: int) -> None:
        self.known, self.values = known, inputs
        self.constants: dict[int, np.ndarray] = {}
        self.instructions: list[Instruction] = []
        self._written: dict[Any, tuple[int, ...]] = {}

    def inline(self, function: ClosedJaxpr, inputs: Sequence[int]) -> list[int]:
        """Write a function's instructions, and return its outputs."""
        jaxpr = function.jaxpr
        numbers = dict(zip(jaxpr.invars, inputs, strict=True))
        for variable, value in zip(jaxpr.constvars, function.consts, strict=True):
            numbers[variable] = self._constant(value, variable)

        def number_of(atom: Any) -> int:
            return self._constant(atom.val, atom) if isinstance(atom, Literal) else numbers[atom]

        for equation in jaxpr.eqns:
            outputs = self._apply(equation, tuple(map(number_of, equation.invars)))
            numbers.update(zip(equation.outvars, outputs, strict=True))
        return list(map(number_of, jaxpr.outvars))

    def _apply(self, equation: Any, inputs: tuple[int, ...]) -> Sequence[int]:
        name = equation.primitive.name
        if name in IDENTITIES:
            return inputs
        if name in CALLS:
            return self.inline(equation.params[CALLS[name]], inputs)
        if name not in self.known:
            raise NotImplementedError(name)
        given = equation.params | (scan_counts(equation) if name == "scan" else {})
        parameters = {key: given[key] for key in self.known[name]}
        key = (name, inputs, *parameters.values())
        if key not in self._written:
            self._written[key] = self._new(len(equation.outvars))
            parameters = {
                key: translate(value, self.known) if isinstance(value, ClosedJaxpr) else value
                for key, value in parameters.items()
            }
            self.instructions.append(Instruction(name, inputs, self._written[key], parameters))
        return self._written[key]

    def _constant(self, value: Any, variable: Any) -> int:
        array = np.asarray(value, variable.aval.dtype)[..., None]  # the same at every point
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._written:
            self._written[key] = self._new(1)
            self.constants[self._written[key][0]] = array
        return self._written[key][0]

    def _new(self, count: int) -> tuple[int, ...]:
        self.values += count
        return tuple(range(self.values - count, self.values))


def scan_counts(scan: Any) -> dict[str, int]:
    """How many of a scan's inputs are carried, and how many scanned over. The latter have an axis
    more than its body sees, and so have the outputs that are not carried."""
    body = scan.params["jaxpr"]
    inputs = zip(scan.invars, body.in_avals, strict=True)
    outputs = zip(scan.outvars, body.out_avals, strict=True)
    return {
        "carried": sum(outer.aval.ndim == inner.ndim for outer, inner in outputs),
        "scanned": sum(outer.aval.ndim > inner.ndim for outer, inner in inputs),
    }
