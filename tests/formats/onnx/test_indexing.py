"""Gathers, scatters, ranks and grids, judged by ONNX Runtime."""

import numpy as np
import pytest

from tests.helpers.onnx_models import check_meaning, kinds, save_model


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize("axis", [1, -1])
def test_top_k(tmp_path, axis, largest):
    body = f"r = Relu(x)  y, i = TopK<axis={axis}, largest={largest}>(r, k)"
    path = save_model(tmp_path, "float[N,6,5] x", body, "float y, int64 i", k=[4])
    check_meaning(path, batch=2)


def test_ranks_pick_elements_without_being_wrapped(tmp_path):
    body = "v, i = TopK<axis=1>(x, k)  y = GatherElements<axis=1>(z, i)"
    graph = check_meaning(save_model(tmp_path, "float[2,6,3] x, float[2,6,4] z", body, k=[2]))
    assert "Select" not in kinds(graph)


@pytest.mark.parametrize("shared", [0, 1])
@pytest.mark.parametrize("places", ["i = Identity(c)", "a = ArgMax<axis=-1>(z)  i = Sub(a, two)"])
def test_gather_nd(tmp_path, places, shared):
    body = f"{places}  y = GatherND<batch_dims={shared}>(x, i)"
    constants = {"c": [[[0, -1]], [[1, 2]]], "two": [2]}
    check_meaning(save_model(tmp_path, "float[2,3,4,5] x, float[2,3,2] z", body, **constants))


@pytest.mark.parametrize("reduction", ["none", "add", "max"])
@pytest.mark.parametrize(
    ("places", "is_slice"),
    [
        ([[1, 1], [1, 2], [2, 1], [2, 2]], True),
        ([[0, 0], [0, 1], [0, 2], [0, -1]], True),
        ([[2, 2], [1, 1], [1, 2], [2, 1]], False),
        ([[0, 0], [0, 2], [3, 1], [1, 3]], False),
    ],
)
def test_scatter_nd(tmp_path, places, is_slice, reduction):
    body = f'y = ScatterND<reduction="{reduction}">(x, i, u)'
    path = save_model(tmp_path, "float[4,4,3] x, float[4,3] u", body, i=places, opset=18)
    assert ("Gather" not in kinds(check_meaning(path))) == (is_slice and reduction == "none")


@pytest.mark.parametrize("corners", [0, 1])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_grid_sample(tmp_path, mode, padding, corners):
    settings = f'mode="{mode}", padding_mode="{padding}", align_corners={corners}'
    reach = 1 if mode == "bicubic" else 2.5  # Beyond the edge, runtimes differ on a cubic.
    grid = np.random.default_rng(0).uniform(-reach, reach, (2, 5, 4, 2)).astype(np.float32)
    check_meaning(
        save_model(tmp_path, "float[2,3,4,6] x", f"y = GridSample<{settings}>(x, g)", g=grid)
    )
