import numpy as np
import pytest
from numpy.testing import assert_array_equal

from requant.data import SampleOptions, open_samples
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
        ("timestamp,w,x,y,z\n0,1.5,-2,1250,0.25\n40,0.5,3,4,-0.75", None),
        ("a,b,c,d,Time (ms)\n1.5,-2,1250,0.25,7\n0.5,3,4,-0.75,3", None),
        ("2026-01-02 10:00,1.5,-2,1250,0.25\n2026-01-02 10:01,0.5,3,4,-0.75", None),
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
        ("1,2,3,5,cat\n1,2,3,4,Cat", "'cat' and 'Cat' would be two classes"),
        ("a,b,c,d\n1,NA,NA,NA\n1,2,3,4", "line 2, column 2"),
        ("a,b,c,d\nNA,NA,NA,NA\n1,2,3,4", "line 2, column 1"),
        ("a,b,c,d\n1,low,red,on\n1,2,3,4", "line 2, column 2"),
        ("a,b,c,d,label\n1,2,3,4,1\n1,2,3,4,NA", "line 3: it has no label"),
        ("time,a,b,c\n0,1,2,3\n5,1,2,3\n9,1,2,3", "3 values beside its time"),
    ],
)
def test_a_doubtful_table_is_refused_with_the_cause(tmp_path, text, message):
    with pytest.raises(SamplesError, match=message):
        opened(tmp_path, text)


def test_true_and_false_are_values(tmp_path):
    samples = opened(tmp_path, "a,b,c,d\n2,false,TRUE,false\n3,true,0,1")
    assert_array_equal(samples.read()["x"][:, 0], [[2, 0, 1, 0], [3, 1, 0, 1]])


STEPS = np.random.default_rng(0).integers(-99, 99, (35, 3)) / 4
STATES = ["run"] * 4 + ["idle"] * 9 + ["run"] * 22


def write_log(path, header="timestamp,x,y,z,label", row="{t},{},{},{},{state}", count=35):
    rows = (row.format(*STEPS[i], t=40 * i, state=STATES[i]) for i in range(count))
    path.parent.mkdir(exist_ok=True)
    path.write_text("\n".join([header, *rows]))
    return path


def windows(path, shape=(1, 10, 3), **options):
    return open_samples(path, {"x": TensorType(DType.FLOAT32, shape)}, SampleOptions(**options))


@pytest.mark.parametrize("shape", [(1, 10, 3), (1, 10, 3, 1), (1, 30), (1, 3, 10)])
def test_a_log_is_cut_into_windows_with_their_commonest_labels(tmp_path, shape):
    samples = windows(write_log(tmp_path / "log.csv"), shape)
    wanted = STEPS[:30].reshape(3, 10, 3)
    wanted = wanted.swapaxes(1, 2) if shape == (1, 3, 10) else wanted
    assert_array_equal(samples.read()["x"], wanted.reshape(3, *shape))
    assert_array_equal(samples.labels, [0, 1, 1])


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("t,x,y,z", "{t},{},{},{}"),
        ("", "{t},{},{},{}"),
        ("Zeit,a,b,c", "{t},{},{},{}"),
        ("", "{},{},{}"),
    ],
)
def test_time_is_neither_a_value_nor_a_label(tmp_path, header, row):
    samples = windows(write_log(tmp_path / "log.csv", header, row))
    assert_array_equal(samples.read()["x"].reshape(30, 3), STEPS[:30])
    assert samples.labels is None


def test_hop_and_columns_choose(tmp_path):
    samples = windows(write_log(tmp_path / "log.csv"), (1, 10, 2), hop=12, columns=("Z", "2"))
    wanted = [STEPS[start : start + 10, [2, 0]] for start in (0, 12, 24)]
    assert_array_equal(samples.read()["x"][:, 0], wanted)


def test_a_window_never_spans_two_files(tmp_path):
    for name, count in (("a/1.csv", 15), ("a/2.csv", 9), ("b/1.csv", 25)):
        write_log(tmp_path / name, "x,y,z", "{},{},{}", count)
    samples = windows(tmp_path)
    assert_array_equal(samples.read()["x"][:, 0], [STEPS[:10], STEPS[:10], STEPS[10:20]])
    assert_array_equal(samples.labels, [0, 1, 1])
    assert_array_equal(samples.files, [0, 2, 2])
    with pytest.raises(SamplesError, match="9 rows are too few"):
        windows(tmp_path / "a/2.csv")
    write_log(tmp_path / "b/2.csv", "z,y,x", "{},{},{}")
    with pytest.raises(SamplesError, match=r"2\.csv: its columns \(z, y, x\)"):
        windows(tmp_path)


def test_a_file_of_labels_may_have_times(tmp_path):
    (tmp_path / "labels.csv").write_text("time,state\n0,b\n400,a\n800,b")
    samples = windows(write_log(tmp_path / "log.csv"), labels=tmp_path / "labels.csv")
    assert_array_equal(samples.labels, [1, 0, 1])
