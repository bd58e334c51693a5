"""Lower an ordinary torch module to a `Network`: trace it, and give each call to its rule."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx, nn

from clipdiet.quant.graph import Input
from clipdiet.quant.lowering.arguments import Arguments
from clipdiet.quant.lowering.builder import Pass
from clipdiet.quant.lowering.reshapes import Unsupported, View
from clipdiet.quant.lowering.rules import RULES, Lowering, operator_name, permuted
from clipdiet.quant.qat.network import Network

_CHANNELS_FIRST = (0, 3, 1, 2)
_REARRANGING = {
    *("view", "reshape", "flatten", "unflatten", "permute", "transpose", "squeeze", "unsqueeze"),
    *("select", "slice", "unbind", "split", "chunk", "contiguous", "clone", "alias"),
    *("mT", "t", "movedim", "index"),
}


def lower(
    module: nn.Module, inputs: tuple[Input, ...], passes: Sequence[Pass] = (), integer: bool = False
) -> Network:
    """Trace `module`, and make a `Network` that computes the same, or raise `Unsupported`.

    `module` takes one real tensor [batch, channels, height, width] for each input. With
    `integer`, what would stay in floating point gets 16 bits.
    """
    examples = tuple(torch.zeros(1, port.shape[2], *port.shape[:2]) for port in inputs)
    program = torch.export.export(module.eval(), examples)
    for call in list(program.graph.nodes):
        if operator_name(call) == "_assert_tensor_metadata":  # Tracing has checked it.
            program.graph.erase_node(call)
    program.graph.eliminate_dead_code()
    signature = program.graph_signature
    stored = {**program.state_dict, **program.constants}
    known: dict[Any, Any] = {
        spec.arg.name: stored[spec.target].detach() for spec in signature.input_specs if spec.target
    }
    for name, port in zip(signature.user_inputs, inputs, strict=True):
        known[name] = permuted(View.whole(port.name, (1, *port.shape)), _CHANNELS_FIRST)
    calls = [call for call in program.graph.nodes if call.op == "call_function"]
    _refuse_unknown(calls, set(signature.user_inputs))

    def read(source: fx.Node) -> Any:
        value = known[source.name]
        shared = isinstance(value, View) and len(source.users) > 1
        return replace(value, shared=True) if shared else value

    lowering = Lowering(inputs)
    for call in calls:
        op = operator_name(call)
        target = call.target
        assert callable(target)
        positional, named = fx.map_arg((call.args, call.kwargs), read)
        if op == "getitem" or not any(_is_traced(known[x.name]) for x in call.all_input_nodes):
            known[call.name] = target(*positional, **named)
        elif op in _REARRANGING:
            known[call.name] = _rearranged(target, *positional, **named)
        else:
            arguments = _arguments(call, read)
            known[call.name] = RULES[op](lowering, call, arguments)
            arguments.refuse_unread()
    result = known[signature.user_outputs[0]]
    return lowering.finish(lowering.value(result, lowering.order(result)), passes, integer)


def _arguments(call: fx.Node, read: Callable[[fx.Node], Any]) -> Arguments:
    """The arguments of a call by name, from its operator's schema."""
    schema = getattr(call.target, "_schema").arguments  # noqa: B009
    names = ["input" if entry.name == "self" else entry.name for entry in schema]
    defaults = {entry.name: entry.default_value for entry in schema if entry.has_default_value()}
    given = dict(zip(names, call.args, strict=False)) | call.kwargs
    return Arguments(operator_name(call), defaults | dict(fx.map_arg(given, read)), defaults)


def _refuse_unknown(calls: list[fx.Node], traced: set[Any]) -> None:
    """Name every operator that has no rule. Those on weights alone are computed, and need none."""
    unknown = set()
    for call in calls:
        if any(source.name in traced for source in call.all_input_nodes):
            traced.add(call.name)
            unknown.add(operator_name(call))
    unknown -= {*RULES, *_REARRANGING, "getitem"}
    if unknown:
        raise Unsupported(f"the integer graph has no {', '.join(sorted(unknown))}")


def _is_traced(value: Any) -> bool:
    return isinstance(value[0] if isinstance(value, list) else value, View)


def _rearranged(
    target: Callable[..., Any], view: View, *arguments: Any, **named: Any
) -> View | list[View]:
    """Give a rearranging operator the positions, with all its arguments."""
    moved = target(view.positions.contiguous(), *arguments, **named)
    if isinstance(moved, Tensor):
        return replace(view, positions=moved)
    return [replace(view, positions=part, shared=True) for part in moved]
