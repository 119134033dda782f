"""Inputs that are fed what an output gave in the call before: which they are, and carrying them from call to call."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from trtbuild.recipe.schema import Recipe
from trtbuild.records.interface import Feed, Interface, Port, State, batch_of
from trtbuild.support.errors import listed, nearest
from trtbuild.support.packing import dtype_named


def states_of(recipe: Recipe, inputs: list[Port]) -> list[State]:
    """As the recipe names them. See `state_faults` for whether they suit the model."""
    tied = [(port, output) for port in inputs if (output := recipe.input(port.name).state_of)]
    lead = next((port for port in inputs if port.shape and not recipe.input(port.name).state_of), None)
    return [
        State(port.name, output, _first_shape(recipe, port), _batch_axis(recipe, port, lead)) for port, output in tied
    ]


def _first_shape(recipe: Recipe, port: Port) -> list[int]:
    given = recipe.input(port.name).shape
    return list(given[0].min) if given else [dim for dim in port.shape or () if isinstance(dim, int)]


def _batch_axis(recipe: Recipe, port: Port, lead: Port | None) -> int | None:
    """The dynamic axis that has the name of the first axis of `lead`, or else its range."""

    def ranges(each: Port, axis: int) -> list[list[int]]:
        return [[*e.min[axis:][:1], *e.max[axis:][:1]] for e in recipe.input(each.name).shape[:1]]

    if lead is None or not lead.shape or not isinstance(batch := lead.shape[0], str):
        return None
    dynamic = [axis for axis, dim in enumerate(port.shape or ()) if isinstance(dim, str)]
    named = [axis for axis in dynamic if batch and port.shape and port.shape[axis] == batch]
    return next(iter(named or [axis for axis in dynamic if ranges(port, axis) == ranges(lead, 0)]), None)


def state_faults(recipe: Recipe, interface: Interface) -> Iterator[str]:
    inputs, outputs = ({port.name: port for port in side} for side in (interface.inputs, interface.outputs))
    states = states_of(recipe, interface.inputs)
    for state in states:
        key, port, output = f"inputs.{recipe.input_key(state.input)}", inputs[state.input], outputs.get(state.output)
        if output is None:
            yield f"{key}.state_of: the model has no output {state.output!r}.{nearest(state.output, outputs)}"
        elif not are_alike(port, output):
            yield f"{key}.state_of: {output.name!r} is {output}, which cannot be fed to {port.name!r}, {port}."
        elif port.is_dynamic and not recipe.input(port.name).shape and not recipe.target.engine:
            yield f"{key}.shape: the state is {port}, and starts as zeros of its smallest shape. Give its range."
    if states and len(states) == len(inputs):
        yield f"Every input is a state, so no data would reach the model. Remove state_of from {listed(list(inputs))}."
    if states and recipe.validation.metric:
        yield "validation.metric has a label for each call, and with state_of a sample is a sequence. Remove it."


def are_alike(port: Port, output: Port) -> bool:
    """Whether what `output` gives may fit `port`."""
    if port.shape is None or output.shape is None:
        return port.dtype == output.dtype
    sizes = zip(port.shape, output.shape, strict=False)
    fits = all(isinstance(one, str) or isinstance(other, str) or one == other for one, other in sizes)
    return port.dtype == output.dtype and len(port.shape) == len(output.shape) and fits


@dataclass(frozen=True)
class Loop:
    states: list[State]
    dtypes: dict[str, str]  # By input.
    unjudged: list[str]  # Outputs that matter only by what they do to later calls.

    @classmethod
    def of(cls, recipe: Recipe, interface: Interface) -> "Loop":
        carried = [each.output for each in interface.states if each.output not in recipe.outputs]
        unjudged = carried if any(port.name not in carried for port in interface.outputs) else []
        return cls(interface.states, {port.name: port.dtype for port in interface.inputs}, unjudged)

    @property
    def grows(self) -> bool:
        return any(0 in each.shape for each in self.states)

    def start(self, step: Feed) -> Feed:
        return {each.input: each.first(dtype_named(self.dtypes[each.input]), batch_of(step)) for each in self.states}

    def after(self, outputs: Feed) -> Feed:
        return {e.input: outputs[e.output].astype(dtype_named(self.dtypes[e.input]), copy=False) for e in self.states}

    def judged(self, outputs: Feed) -> Feed:
        return {name: values for name, values in outputs.items() if name not in self.unjudged}

    def through(self, steps: Iterable[Feed], run: Callable[[Feed], Feed]) -> Iterator[tuple[Feed, Feed]]:
        """Each call of one sequence, with the state that `run` itself gave, and its outputs."""
        state = None
        for step in steps:
            outputs = run(feed := {**step, **(state or self.start(step))})
            state = self.after({**feed, **outputs})
            yield feed, outputs
