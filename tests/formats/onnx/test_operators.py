"""Attributes in combinations that ONNX's own cases leave out, judged by ONNX Runtime."""

import itertools

import numpy as np
import onnx
import pytest

from tests.helpers.onnx_models import check_meaning, kinds, make_model, read_graph, save_model

PADDINGS = ["pads=[0,0,0,0]", "pads=[2,0,1,1]", 'auto_pad="SAME_UPPER"', 'auto_pad="SAME_LOWER"']


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize(("groups", "channels"), [(1, 5), (2, 6), (4, 8)])
def test_convolution(tmp_path, padding, groups, channels):
    body = f"y = Conv<group={groups}, strides=[2,3], {padding}>(x, w, b)"
    weights = {"w": (channels, 4 // groups, 3, 2), "b": (channels,)}
    graph = check_meaning(save_model(tmp_path, "float[N,4,8,7] x", body, **weights), batch=3)
    assert ("DepthwiseConv2D" in kinds(graph)) == (groups == 4)


@pytest.mark.parametrize("padding", [*PADDINGS, "output_padding=[1,2]", "output_shape=[8,13]"])
@pytest.mark.parametrize("groups", [1, 2])
def test_transposed_convolution(tmp_path, padding, groups):
    body = f"y = ConvTranspose<group={groups}, strides=[2,3], {padding}>(x, w, b)"
    check_meaning(save_model(tmp_path, "float[1,4,4,5] x", body, w=(4, 3, 3, 4), b=(3 * groups,)))


def test_layers_over_one_dimension_keep_only_the_ports_transposes(tmp_path):
    body = """a = Conv<dilations=[2], pads=[4,0]>(x, w)  r = Relu(a)  s = Add(r, x)
        p = MaxPool<kernel_shape=[2], strides=[2], ceil_mode=1>(s)
        u = ConvTranspose<strides=[2]>(p, w)  y = Resize<mode="linear">(u, , scales)"""
    scales = np.float32([1, 1, 2])
    path = save_model(tmp_path, "float[N,4,9] x", body, w=(4, 4, 3), scales=scales)
    assert kinds(check_meaning(path, batch=2)).count("Transpose") == 2


POOLS = ["MaxPool<", "AveragePool<count_include_pad=0,", "AveragePool<count_include_pad=1,"]


@pytest.mark.parametrize("pool", POOLS)
@pytest.mark.parametrize("ceil", [0, 1])
def test_pools(tmp_path, pool, ceil):
    for size, pads in itertools.product([5, 6, 7], ["0,0,0,0", "1,1,1,1", "0,1,2,0"]):
        body = f"y = {pool} kernel_shape=[3,2], strides=[2,3], pads=[{pads}], ceil_mode={ceil}>(x)"
        check_meaning(save_model(tmp_path, f"float[1,2,{size},{size}] x", body, opset=19))


MODES = [
    'mode="linear"',
    'mode="cubic"',
    *(f'nearest_mode="{m}"' for m in ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")),
]
COORDINATES = ["half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("coordinates", COORDINATES)
def test_resize(tmp_path, mode, coordinates):
    body = f'y = Resize<{mode}, coordinate_transformation_mode="{coordinates}">(x, , , sizes)'
    for size in [12, 20], [3, 5], [9, 7], [4, 15], [14, 26]:
        check_meaning(save_model(tmp_path, "float[1,2,6,10] x", body, sizes=[1, 2, *size]))


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ('mode="nearest"', "ResizeNearest"),
        ('nearest_mode="floor", coordinate_transformation_mode="asymmetric"', "ResizeNearest"),
        ('mode="linear", coordinate_transformation_mode="pytorch_half_pixel"', "ResizeBilinear"),
        ('mode="linear", coordinate_transformation_mode="align_corners"', "ResizeBilinear"),
    ],
)
def test_the_usual_upsampling_is_one_operator(tmp_path, attributes, expected):
    scales = np.float32([1, 1, 2, 2])
    body = f"y = Resize<{attributes}>(x, , scales)"
    assert kinds(read_graph(save_model(tmp_path, "float[1,2,5,6] x", body, scales=scales))) == [
        expected
    ]


def test_a_scale_that_gives_no_whole_size_keeps_its_own_spacing(tmp_path):
    scales = np.float32([1, 1, 1.5, 0.5])
    body = 'y = Resize<mode="linear">(x, , scales)'
    check_meaning(save_model(tmp_path, "float[1,2,5,7] x", body, scales=scales))


def test_softmax_before_opset_13_spans_the_trailing_axes(tmp_path):
    check_meaning(save_model(tmp_path, "float[2,3,4] x", "y = Softmax(x)", opset=11))


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("layer", "gates"), [("RNN<", 1), ("GRU<", 3), ("GRU<linear_before_reset=1,", 3), ("LSTM<", 4)]
)
def test_recurrent_layers(tmp_path, direction, layer, gates):
    body = f"""t = Transpose<perm=[1,0,2]>(x)
        y, h = {layer} hidden_size=5, direction="{direction}">(t, w, r, b)"""
    count = 1 + (direction == "bidirectional")
    shapes = {"w": (count, 5 * gates, 3), "r": (count, 5 * gates, 5), "b": (count, 10 * gates)}
    path = save_model(tmp_path, "float[N,4,3] x", body, "float y, float h", **shapes)
    check_meaning(path, batch=2)


@pytest.mark.parametrize(
    "body",
    [
        'y = DepthToSpace<blocksize=2, mode="CRD">(c)',
        "g = Reshape(c, to)  n = InstanceNormalization(g, b, b)  s = Shape(c)  y = Reshape(n, s)",
    ],
)
def test_pytorchs_pixel_shuffle_and_group_norm_keep_no_transpose(tmp_path, body):
    constants = {"w": (8, 3, 1, 1), "to": [0, 2, -1], "b": (2,)}
    path = save_model(tmp_path, "float[N,3,4,5] x", "c = Conv(x, w) " + body, **constants)
    check_meaning(path, batch=2)
    assert "Transpose" not in kinds(read_graph(path))


def test_shape_arithmetic_is_folded_and_leaves_the_batch_open(tmp_path):
    body = """c = Conv(x, w)  s = Shape(c)  n = Gather(s, first)
        to = Concat<axis=0>(n, rest)  f = Reshape(c, to)  y = Gemm<transB=1>(f, dense)"""
    constants = {"w": (2, 3, 1, 1), "first": [0], "rest": [-1], "dense": (4, 40)}
    path = save_model(tmp_path, "float[N,3,4,5] x", body, **constants)
    assert check_meaning(path, batch=4).open_batch == {"x"}
    assert kinds(read_graph(path)) == ["Conv2D", "Reshape", "FullyConnected"]


def test_a_condition_on_a_shape_picks_its_branch(tmp_path):
    body = """n = Size(x)  small = Less(n, limit)
        y = If(small) <then_branch = a () => (float[3] p) { p = Relu(x) },
                       else_branch = b () => (float[3] q) { q = Sinh(x) }>"""
    assert kinds(check_meaning(save_model(tmp_path, "float[3] x", body, limit=5))) == ["Clamp"]


def test_layers_keep_the_names_of_their_tensors(tmp_path):
    body = "features = Conv(x, w)  active = Relu(features)  y = Conv(active, w)"
    graph = read_graph(save_model(tmp_path, "float[1,2,3,3] x", body, w=(2, 2, 1, 1)))
    assert [node.output.name for node in graph.nodes] == ["features", "active", "y"]


VOLUME_PADDINGS = ["pads=[2,0,1,0,1,1]", 'auto_pad="SAME_UPPER"']


@pytest.mark.parametrize("padding", [*VOLUME_PADDINGS, "dilations=[2,1,2]"])
@pytest.mark.parametrize("groups", [1, 2, 4])
def test_convolutions_of_volumes(tmp_path, padding, groups):
    settings = f"group={groups}, strides=[2,1,2], {padding}"
    for kind, filters in (("Conv", (8, 4 // groups)), ("ConvTranspose", (4, 8 // groups))):
        body, weights = f"y = {kind}<{settings}>(x, w, b)", {"w": (*filters, 3, 2, 3), "b": (8,)}
        check_meaning(save_model(tmp_path, "float[N,4,6,5,7] x", body, **weights), batch=2)


def test_layers_of_volumes_keep_only_the_ports_transposes(tmp_path):
    body = """a = Conv<pads=[1,1,1,1,1,1]>(x, w)  r = Relu(a)
        p = MaxPool<kernel_shape=[2,2,2], strides=[2,2,2]>(r)  y = Conv(p, w)"""
    path = save_model(tmp_path, "float[N,4,8,8,8] x", body, w=(4, 4, 3, 3, 3))
    assert kinds(check_meaning(path, batch=2)).count("Transpose") == 2


@pytest.mark.parametrize(
    ("body", "kind"),
    [
        ("c = Greater(x, zero)  m = Mul(a, x)  y = Where(c, x, m)", "Prelu"),
        ("c = LessOrEqual(x, zero)  m = Div(x, five)  y = Where(c, m, x)", "LeakyRelu"),
        ("c = Less(zero, x)  y = Where(c, x, zero)", "Clamp"),
        ("c = Less(x, zero)  m = Mul(a, x)  y = Where(c, x, m)", "Select"),
        ("c = Greater(x, five)  m = Mul(a, x)  y = Where(c, x, m)", "Select"),
    ],
)
def test_activations_that_are_spelled_with_where(tmp_path, body, kind):
    path = save_model(tmp_path, "float[1,3,4,4] x", body, zero=0.0, five=5.0, a=(3, 1, 1))
    assert kinds(check_meaning(path))[-1] == kind


def test_scan_runs_along_any_axis_in_either_direction(tmp_path):
    body = """last, y = Scan<num_scan_inputs=1, scan_input_axes=[1], scan_input_directions=[1],
        scan_output_axes=[-1], body = step (float[2] h, float[2] row) => (float[2] g, float[2] o) {
            s = Add(h, row)  g = Tanh(s)  o = Mul(g, w) }>(start, x)"""
    outputs = "float last, float y"
    check_meaning(save_model(tmp_path, "float[2] start, float[2,4] x", body, outputs, w=(2,)))


def test_a_loop_ends_when_its_condition_on_the_step_fails(tmp_path):
    body = """last, y = Loop<body = step (int64 i, bool c, float[3] h)
        => (bool d, float[3] g, float[3] o) {
        d = Less(i, two)  row = Gather(x, i)  g = Add(h, row)  o = Relu(g) }>(trips, go, start)"""
    constants = {"two": np.int64(2), "go": np.True_, "start": (3,)}
    model = make_model("float[5,3] x", body, "float last, float y", **constants)
    model.graph.node[0].input[0] = ""  # older parsers cannot leave out a first input
    onnx.save(model, tmp_path / "model.onnx")
    check_meaning(tmp_path / "model.onnx")
