import numpy as np
import pytest
from numpy.testing import assert_array_equal

from requant.data import open_samples
from requant.ir import DType, TensorType
from requant.support.errors import SamplesError

VALUES = np.float32([[1.5, -2, 1250, 0.25], [0.5, 3, 4, -0.75]])


def opened(tmp_path, text, encoding="utf-8"):
    path = tmp_path / "samples.csv"
    path.write_bytes(text.encode(encoding))
    return open_samples(path, {"x": TensorType(DType.FLOAT32, (1, 4))})


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ("1.5,-2,1250,.25\n0.5,3,4,-7.5e-1", None),
        ("w,x,y,z\r\n1.5,-2,1250,0.25,,\r\n\r\n,,,\r\n0.5,3,4,-0.75\r\n", None),
        ("Readings für 2026\n\na;b;c;d\n1,5;-2;1.250;0,25\n0,5;3;4;-0,75", None),
        ('sep=,\n"1.5", \u22122, "1,250", 0.25\n0.5, 3, 4, -0.75', None),
        ("# saved by NumPy\n1.5 -2 1250 0.25\n0.5 3 4 -0.75", None),
        (",0,1,2,3\n0,1.5,-2,1250,0.25\n1,0.5,3,4,-0.75", None),
        ("Label\ta\tb\tc\td\n7\t1.5\t-2\t1 250\t0.25\n3\t0.5\t3\t4\t-0.75", [7, 3]),
        ("a,b,c,d,label,note\n1.5,-2,1250,0.25,7,ok\n0.5,3,4,-0.75,3,odd", [7, 3]),
        ("1.5,-2,1250,0.25,7\n0.5,3,4,-0.75,3", [7, 3]),
        ("yes,1.5,-2,1250,0.25\nno,0.5,3,4,-0.75", [1, 0]),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_spreadsheet_gives_what_a_clean_file_does(tmp_path, text, labels, encoding):
    samples = opened(tmp_path, text, encoding)
    assert_array_equal(samples.read()["x"][:, 0], VALUES)
    assert_array_equal(samples.labels, labels)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,2,3,5\n1,2,3", "line 2: it has 3"),
        ("1,2,3,5\n1,,3,4", "line 2, column 2: the cell is empty"),
        ("#DIV/0!,2,3,4\n1,2,3,4", "line 1, column 1: '#DIV/0!'"),
        ("1,250;2;3;4", "'1,250' may be 1250 or 1.25"),
        ("1,5;2.5;3;4", "column 2: '2.5' is not a number like the others"),
        ("1,2,3,4,5\n2,2,3,4,6", "unclear which"),
        ("1,e1,3,4", "'e1' is not a number"),
        ("1,2,3", "3 values, but the model takes 4"),
        ("p0,p2,p1,p3\n1,2,3,4", "out of order"),
        ("a,b,c,d", "no samples"),
    ],
)
def test_a_doubtful_table_is_refused_with_the_cause(tmp_path, text, message):
    with pytest.raises(SamplesError, match=message):
        opened(tmp_path, text)
