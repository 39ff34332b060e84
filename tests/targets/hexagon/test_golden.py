"""Against inputs and outputs that were recorded from the real library."""

import json

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from requant.formats.loading import load_model
from requant.support.diagnostics import collect_remarks
from requant.targets.hexagon import Simulator, to_hexagon
from requant.targets.hexagon.graph import OP_IDS
from requant.targets.hexagon.ranges import MinMax, unsigned
from tests.helpers import needs
from tests.helpers.hexagon import (
    constant_inputs,
    declared,
    largest_gap,
    op_names,
    write_bare_folder,
)

GOLDEN = needs.folder_from("REQUANT_HEXAGON_GOLDEN", "vectors recorded from Hexagon NN")
CASES = sorted(path.stem for path in GOLDEN.glob("models/*.tflite"))

CONV, DEPTHWISE = "Supernode_8x8p32to8", "DepthwiseSupernode_8x8p32to8"
REQUANTIZE, CONCAT = "Requantize_8to8", "QuantizedConcat_8"
TABLE = ["CastUInt8ToInt32", "Gather_8"]

WRONG_ANSWERS = {
    "convref_pt_same_s2_even": [CONV],
    "dw_pc_5x5_s2_c64": ["QuantizedSplit_8", DEPTHWISE, DEPTHWISE, CONCAT],
    "dw_pc_5x5_s2_c72": [*["QuantizedSlice_8"] * 3, *[DEPTHWISE] * 3, CONCAT],
    "dw_pc_s3": [DEPTHWISE, "QuantizedStridedSlice_8"],
    "fc_k8": [CONV],
    "fc_pc_as_delegate": [CONV],
    "relu_new_q": [REQUANTIZE],
    "l2norm": ["L2Normalize_8_ref", REQUANTIZE],
}
"""What we emit for the models whose recorded nodes compute something else."""

BETTER_FORMS = {
    **dict.fromkeys(["add", "add_bcast", "add_saturating"], ("QuantizedAdd_8p8to8",)),
    **dict.fromkeys(["sub", "sub_bcast"], ("QuantizedSub_8p8to8",)),
    **dict.fromkeys(["fc", "fc_ref", "fc_k8_ref", "fc_k8_as_conv", "fc_pc_as_conv"], (CONV,)),
    **dict.fromkeys([name for name in CASES if name.startswith("convref")], (CONV,)),
    **dict.fromkeys(["logistic", "logistic_ref", "tanh", "tanh_ref"], TABLE),
    **dict.fromkeys(["relu_new_q_fixed", "relu6_new_q_fixed"], (REQUANTIZE,)),
    **dict.fromkeys(["softmax", "softmax_ref"], ("QuantizedSoftmax_8", REQUANTIZE)),
    "avgpool_ref": ["QuantizedAvgPool_8", REQUANTIZE],
    "maxpool_ref": ["QuantizedMaxPool_8"],
    "mean": ["QuantizedMean_8"],
    "concat_u8_mixed": [REQUANTIZE, REQUANTIZE, CONCAT],
    "l2norm_ref": ["L2Normalize_8_ref", REQUANTIZE],
}
"""Where our nodes differ from the recorded ones, as docs/hexagon.md explains."""

OTHER_CONSTANTS = {"conv_pc_spread10000", "dw_pc_5x5_s2_c64_split"}
SOUND = [name for name in CASES if name not in WRONG_ANSWERS]


def recorded(case):
    paths = [*GOLDEN.glob(f"{case}.npz"), *sorted(GOLDEN.glob(f"{case}.?.npz"))]
    assert paths
    return [np.load(path) for path in paths]


def arrays(record, prefix):
    return [record[f"{prefix}{index}"] for index in range(record[f"n_{prefix}"])]


def lowered(case):
    with collect_remarks():
        return to_hexagon(load_model(GOLDEN / f"models/{case}.tflite").graph())


def simulate(record, folder):
    """The recorded node, between an INPUT for what it was given and an OUTPUT for all it gave."""
    nodes, blobs, refs, fed = [], {}, [], []
    for index, array in enumerate(arrays(record, "in")):
        if record["is_const"][index]:
            blobs[f"c{index}"] = array
            nodes.append({"id": 10 + index, "op": "Const", "blob": f"c{index}"})
            refs.append([10 + index, 0])
        else:
            refs.append([1, len(fed)])
            fed.append(array)
    results = list(map(declared, arrays(record, "out")))
    operation = {"op": str(record["op"]), "padding": str(record["padding"])}
    nodes += [
        {"id": 1, "op": "INPUT", "outputs": list(map(declared, fed))},
        {"id": 2, **operation, "inputs": refs, "outputs": results},
        {"id": 3, "op": "OUTPUT", "inputs": [[2, index] for index in range(len(results))]},
    ]
    write_bare_folder(folder, nodes, blobs)
    batch = {f"input_{index}": array[None] for index, array in enumerate(fed)}
    return [result[0] for result in Simulator.open(folder).run(batch).values()]


def test_operator_numbers_are_the_librarys():
    assert OP_IDS.items() <= json.loads((GOLDEN / "op_ids.json").read_text()).items()


@pytest.mark.parametrize("case", SOUND)
def test_each_simulated_node_is_within_a_code(case, tmp_path):
    for record in recorded(case):
        ours, theirs = simulate(record, tmp_path), arrays(record, "out")
        if record["op"] == "QuantizedAvgPool_8" and case == "avgpool_global":
            # The library's range here depends on unused lanes of its vectors: compare on its grid.
            own, other = (MinMax(low.item(), high.item()) for _, low, high in (ours, theirs))
            ours = [other.encode(own.decode(ours[0])), *theirs[1:]]
        for found, expected in zip(ours, theirs, strict=True):
            if expected.dtype == np.float32:
                assert found == pytest.approx(expected, rel=1e-4)
            else:
                assert largest_gap(found, expected) <= 1


@pytest.mark.parametrize("case", CASES)
def test_the_lowered_model_is_within_a_code_of_litert(case):
    graph, record = lowered(case), np.load(GOLDEN / f"models/{case}.npz")
    batch = {port: unsigned(record[f"in{i}"])[None] for i, port in enumerate(graph.inputs)}
    (found,) = Simulator(graph).run(batch).values()
    assert largest_gap(found[0], unsigned(record["litert"])) <= 1


@pytest.mark.parametrize("case", sorted(set(SOUND) - OTHER_CONSTANTS))
def test_lowering_gives_the_recorded_constants(case):
    graph, records = lowered(case), recorded(case)
    assert op_names(graph) == list(BETTER_FORMS.get(case) or [each["op"] for each in records])
    by_op = {str(record["op"]): record for record in records}
    for node in graph.operations:
        if node.op in by_op and (node.op != REQUANTIZE or case != "concat_u8_mixed"):
            record, ours = by_op[node.op], constant_inputs(graph, node)
            # A subtraction also gets its output range, and a concatenation other ranges.
            count = 1 if case == "concat_u8_mixed" else record["n_in"]
            assert len(ours) == record["n_in"] + 2 * case.startswith("sub")
            for index in np.flatnonzero(record["is_const"][:count]):
                assert_array_equal(ours[index], record[f"in{index}"], strict=True)


@pytest.mark.parametrize("case", sorted(OTHER_CONSTANTS))
def test_other_constants_are_closer_to_the_models_real_weights(case):
    def real_weights(inputs):
        return (
            MinMax(inputs[4].item(), inputs[5].item())
            .decode(inputs[1])
            .reshape(-1, inputs[12].size)
            * inputs[12].ravel()
        )

    weights = load_model(GOLDEN / f"models/{case}.tflite").graph().nodes[0].inputs[1]
    real = weights.quantization.dequantize(weights.array)
    real = np.moveaxis(real, weights.quantization.axis, -1).reshape(
        -1, len(weights.quantization.scales)
    )
    graph = lowered(case)
    ours = [constant_inputs(graph, node) for node in graph.operations if "Supernode" in node.op]
    theirs = [arrays(record, "in") for record in recorded(case) if "Supernode" in str(record["op"])]
    ours, theirs = (
        np.abs(np.hstack(list(map(real_weights, each))) - real) for each in (ours, theirs)
    )
    assert ours.max() <= max(weights.quantization.scales) / 2048
    assert ours.max() <= theirs.max() + 1e-6


@pytest.mark.parametrize("case", WRONG_ANSWERS)
def test_a_wrong_answer_is_not_emitted(case):
    graph = lowered(case)
    assert op_names(graph) == WRONG_ANSWERS[case]
    for node in graph.operations:
        if node.op == DEPTHWISE:
            inputs = constant_inputs(graph, node)
            assert inputs[1].shape[2] <= 32
            assert max(inputs[6].shape) <= 2
