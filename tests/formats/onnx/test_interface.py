import pytest

from requant.support.diagnostics import collect_remarks
from requant.support.errors import ModelError, UnsupportedError, UsageError
from tests.helpers.onnx_models import check_meaning, kinds, read_graph, save_model


@pytest.fixture
def framed(tmp_path):
    """A convolution between steps that cannot be read."""
    body = "pre = Sinh(x)  c = Conv(pre, w)  r = Relu(c)  y = other.Decode(r, extra)"
    return save_model(tmp_path, "float[1,3,4,5] x, float[2] extra", body, w=(2, 3, 1, 1))


def test_all_unsupported_nodes_are_listed_at_once(tmp_path):
    body = """a = Sinh(x)  b = MaxPool<kernel_shape=[2,2], dilations=[2,2]>(a)
        c = Floor(b)  d = other.Thing(c)  e = Relu(d)  y = Cosh(e)"""
    with pytest.raises(UnsupportedError) as caught:
        read_graph(save_model(tmp_path, "float[1,2,8,8] x", body))
    assert [str(each) for each in caught.value.refusals] == [
        "a (Sinh): requant has no such operator",
        "b (MaxPool): a dilated pool is not supported",
        "c (Floor): it is supported only on constants",
        "d (Thing): operators of the domain other are not supported",
        "y (Cosh): requant has no such operator",
    ]


def test_what_is_cut_off_need_not_be_supported(framed):
    graph = read_graph(framed, inputs=("pre",), outputs=("r",))
    assert kinds(graph) == ["Conv2D", "Clamp"]
    assert {port: x.shape for port, x in graph.inputs.items()} == {"pre": (1, 4, 5, 3)}


def test_a_cut_takes_a_shape_in_the_sources_layout(framed):
    graph = read_graph(framed, inputs=("pre",), outputs=("r",), input_shape={"pre": (1, 3, 6, 7)})
    assert graph.outputs["r"].shape == (1, 6, 7, 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"outputs": ("pree",)}, "Did you mean 'pre'"),
        ({"input_shape": {"y": (1,)}}, "has no input 'y'"),
        ({"input_shape": {"x": (1, 4, 5, 3)}}, r"x is \[1, 3, 4, 5\]"),
        ({"inputs": ("r",), "outputs": ("c",)}, "no output depends on 'r'"),
    ],
)
def test_wrong_options_are_explained(framed, options, message):
    with pytest.raises(UsageError, match=message):
        read_graph(framed, **options)


def test_open_lengths_ask_for_a_shape(tmp_path):
    path = save_model(tmp_path, "float[N,3,H,W] x", "y = Relu(x)")
    with pytest.raises(ModelError, match="--input-shape x=1,3,H,W"):
        read_graph(path)


def test_a_named_length_is_fixed_for_every_input(tmp_path):
    path = save_model(tmp_path, "float[N,T] x, float[N,T] mask", "y = Mul(x, mask)")
    graph = read_graph(path, input_shape={"x": (2, 7)})
    assert (graph.inputs["mask"].shape, graph.open_batch) == ((2, 7), set())


def test_a_batch_that_the_model_fixes_is_closed_with_a_warning(tmp_path):
    path = save_model(tmp_path, "float[N,6] x", "y = Reshape(x, to)", to=[1, 2, 3])
    with collect_remarks() as remarks:
        assert read_graph(path).open_batch == set()
    assert "fixed at 1" in remarks.warnings[0]


def test_a_squeeze_that_would_drop_the_batch_fixes_it(tmp_path):
    path = save_model(tmp_path, "float[N,3,1,4] x", "s = Squeeze(x)  y = Softmax<axis=1>(s)")
    with collect_remarks():
        graph = check_meaning(path)
    assert (graph.outputs["y"].shape, graph.open_batch) == ((3, 4), set())


def test_a_model_that_takes_nhwc_already_keeps_its_ports(tmp_path):
    body = "t = Transpose<perm=[0,3,1,2]>(x)  c = Conv(t, w)  y = Transpose<perm=[0,2,3,1]>(c)"
    graph = read_graph(save_model(tmp_path, "float[1,4,5,3] x", body, w=(2, 3, 1, 1)))
    assert kinds(graph) == ["Conv2D"]
    assert (graph.inputs["x"].shape, graph.outputs["y"].shape) == ((1, 4, 5, 3), (1, 4, 5, 2))
