"""TFLite's variables, which are states: the graph gets an input and an output for each."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from requant import ops
from requant.formats.importer import require
from requant.formats.tflite.builder import FileBuilder, SubgraphBuilder
from requant.formats.tflite.carried import reachable_bodies
from requant.formats.tflite.schema import Table, entry, listed, operator_name, text, tfl
from requant.formats.tflite.tensors import read_contents, read_type, stored_bytes
from requant.ir import Array, DType, Graph, State, TensorType, Value
from requant.support.errors import ModelError

_HANDLE, _READ, _ASSIGN, _ONCE = "VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE", "CALL_ONCE"


class LiftedSubgraph:
    """A subgraph in which no tensor changes: `table` has ports in the place of variables.

    The operators on resource variables are gone. One that updates variable tensors has a further
    result for each.
    """

    def __init__(self, file: Table, index: int) -> None:
        source = entry(file.subgraphs, index, "subgraph")
        self._file, self._prefix = file, f"{index}/" if index else ""
        self.table = copy.copy(source)
        self.table.tensors, self.table.operators = list(listed(source.tensors)), []
        self._handles: dict[int, str] = {}
        self._initial: dict[str, Array] = {}
        self._first: dict[str, int] = {}
        self._last: dict[str, int] = {}
        self._aliases: dict[int, int] = {}
        self._updated: dict[int, list[int]] = {}
        self._variable_tensors = {
            i for i, tensor in enumerate(self.table.tensors) if tensor.isVariable
        }
        for operator in listed(source.operators):
            self._visit(operator)

        self.states = [self._state(name) for name in self._first]
        self.inputs = dict(self._first)
        self.outputs = self.current({each.output: self._last[each.input] for each in self.states})

    def current(self, ports: Mapping[str, int]) -> dict[str, int]:
        """With the tensors that hold these ports' values in `table`."""
        return {port: self._aliases.get(index, index) for port, index in ports.items()}

    def updated_by(self, operator: Table) -> list[int]:
        """The operands that are variable tensors, whose next values are its last results."""
        return self._updated.get(id(operator), [])

    def _visit(self, operator: Table) -> None:
        kind, results = _kind(self._file, operator), listed(operator.outputs)
        operands = [self._aliases.get(index, index) for index in listed(operator.inputs)]
        if kind == _HANDLE:
            require(len(results) == 1, f"a {kind} has no result")
            self._handles[results[0]] = _variable_name(operator)
        elif kind in (_READ, _ASSIGN):
            is_sound = len(operands + results) == 2 and operands and operands[0] in self._handles
            require(is_sound, f"a {kind} lacks its variable or its value")
            access = self._read if kind == _READ else self._assign
            access(self._handles[operands[0]], (operands + results)[1])
        elif kind != _ONCE or not self._initialize(operator):
            if not self._handles.keys().isdisjoint(operands) or self._hides_variables(operator):
                raise ModelError(
                    f"It uses a variable inside {kind}, where requant cannot follow it.\n"
                    "Export the model with that state as an input and an output."
                )
            self._keep(operator, operands)

    def _keep(self, source: Table, operands: list[int]) -> None:
        """A variable tensor is a state if it is read before anything has written it."""
        operator, variables = copy.copy(source), self._variable_tensors
        read = [index for index in dict.fromkeys(listed(source.inputs)) if index in variables]
        for index in read:
            if index not in self._aliases and index not in self._first.values():
                name = self._prefix + (text(self.table.tensors[index].name) or "variable")
                name = f"{name}_{index}" if name in self._first else name
                self._first[name] = self._last[name] = index
        updated = read if _updates_variables(self._file, source) else []
        self._updated[id(operator)] = [self._aliases.get(index, index) for index in updated]
        operator.inputs = operands
        operator.outputs = [
            self._renewed(index) if index in variables else index
            for index in listed(source.outputs) + updated
        ]
        self.table.operators.append(operator)

    def _renewed(self, variable: int) -> int:
        tensor = self.table.tensors[variable]
        self._aliases[variable] = self._new_tensor(f"{text(tensor.name)}/next", like=tensor)
        return self._aliases[variable]

    def _new_tensor(self, name: str, like: Table) -> int:
        tensor = copy.copy(like)
        tensor.name, tensor.buffer = name.encode(), 0
        self.table.tensors.append(tensor)
        return len(self.table.tensors) - 1

    def _read(self, name: str, result: int) -> None:
        if name in self._last:
            self._aliases[result] = self._last[name]
        else:
            self._first[name] = self._last[name] = result

    def _assign(self, name: str, value: int) -> None:
        if name not in self._first:  # Another entry point may read it.
            self._first[name] = self._new_tensor(name, like=self.table.tensors[value])
        self._last[name] = value

    def _initialize(self, call: Table) -> bool:
        """Whether all that a CALL_ONCE does is to assign constants. They are the initial values."""
        index = getattr(call.builtinOptions, "initSubgraphIndex", -1)
        body, handles = entry(self._file.subgraphs, index, "subgraph"), dict[int, str]()
        for operator in listed(body.operators):
            kind, operands = _kind(self._file, operator), listed(operator.inputs)
            if kind == _HANDLE:
                handles |= dict.fromkeys(listed(operator.outputs), _variable_name(operator))
            elif kind == _ASSIGN and len(operands) == 2 and operands[0] in handles:
                tensor = body.tensors[operands[1]]
                if (stored := stored_bytes(self._file, tensor)) is None:
                    return False
                self._initial[handles[operands[0]]] = read_contents(tensor, _type(tensor), stored)
            else:
                return False
        return True

    def _hides_variables(self, operator: Table) -> bool:
        bodies = reachable_bodies(self._file, [operator])
        kinds = {_kind(self._file, each) for body in bodies for each in listed(body.operators)}
        return _HANDLE in kinds or any(
            x.isVariable for body in bodies for x in listed(body.tensors)
        )

    def _state(self, name: str) -> State:
        """A runtime copies bytes, so the initial ones mean what they do to the first reader."""
        x, y = (_type(self.table.tensors[ends[name]]) for ends in (self._first, self._last))
        state = State(name, f"{name}/next", is_variable=True)
        codes = self._initial.get(name, state.start(x))
        is_steady = (x.dtype, x.shape, x.size) == (y.dtype, y.shape, codes.size)
        require(is_steady, f"its variable {name} changes its type or its shape")
        values = codes.reshape(x.shape)
        values = x.quantization.dequantize(values) if x.quantization else values
        return replace(state, initial=values) if values.any() else state


def _kind(file: Table, operator: Table) -> str | None:
    return operator_name(file.operatorCodes[operator.opcodeIndex])


def _updates_variables(file: Table, operator: Table) -> bool:
    is_custom = file.operatorCodes[operator.opcodeIndex].customCode
    return bool(is_custom) or str(_kind(file, operator)).endswith(("LSTM", "RNN", "SVDF"))


def _type(tensor: Table) -> TensorType:
    type = read_type(tensor)
    require(type.dtype is not DType.FOREIGN, "a variable has a type that requant cannot hold")
    return type


def _variable_name(handle: Table) -> str:
    parts = (getattr(handle.builtinOptions, field, None) for field in ("container", "sharedName"))
    return "/".join(filter(None, map(text, parts))) or "variable"


class VariableWriter:
    """Each variable is read as late, and assigned as early, as can be. That keeps arenas small."""

    def __init__(self, graph: Graph, out: SubgraphBuilder, initializer: int) -> None:
        self._out = out
        for state in ops.held_variables(graph):
            out.hold(state.input, graph.inputs[state.input], graph.outputs[state.output])
        variables = resource_variables(graph)
        self._unread = {graph.inputs[each.input]: each.input for each in variables}
        self._unassigned = {each.input: graph.outputs[each.output] for each in variables}
        self._handles: dict[str, Value] = {}
        if variables:
            out.add(_ONCE, [], [], tfl.CallOnceOptionsT(initializer))

    def read(self, operands: Iterable[Value]) -> None:
        for value in operands:
            if name := self._unread.pop(value, None):
                self._out.add(_READ, [self._handle(name)], [value])

    def assign(self, results: Sequence[Value] | None = None) -> None:
        """Those that take one of `results`; by default, all that are left."""
        for name, value in list(self._unassigned.items()):
            if results is None or value in results:
                self.read([value, *(x for x, own in self._unread.items() if own == name)])
                self._out.add(_ASSIGN, [self._handle(name), self._unassigned.pop(name)], [])

    def _handle(self, name: str) -> Value:
        if name not in self._handles:
            self._handles[name] = _write_handle(name, self._out)
        return self._handles[name]


def write_initializer(graphs: Iterable[Graph], file: FileBuilder) -> int:
    """The index of a new subgraph that gives every variable its initial value, if there are any."""
    out = SubgraphBuilder(file, {}, {})
    variables = {s.input: (s, each) for each in graphs for s in resource_variables(each)}
    for name, (state, graph) in variables.items():
        type = graph.inputs[name].type
        out.add(_ASSIGN, [_write_handle(name, out), Value("", type, data=state.start(type))], [])
    if variables:
        file.subgraphs.append(tfl.SubGraphT(out.tensors, [], [], out.operators, "initializer"))
    return len(file.subgraphs) - 1


def resource_variables(graph: Graph) -> list[State]:
    held = ops.held_variables(graph)
    return [state for state in graph.states if state.is_variable and state not in held]


def _write_handle(name: str, out: SubgraphBuilder) -> Value:
    handle = Value("", TensorType(DType.FOREIGN, ()))
    out.add(_HANDLE, [], [handle], tfl.VarHandleOptionsT("", name))
    out.tensors[out.index(handle)].type = tfl.TensorType.RESOURCE
    return handle
