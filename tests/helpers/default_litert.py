"""Running many small files on LiteRT as it comes, under any Python that has it.

As a script it needs nothing of requant, so the Python may be an emulated one.
"""

import pickle
import subprocess
import sys
from pathlib import Path

from ai_edge_litert.interpreter import Interpreter


def run_files(python, jobs, folder):
    """A job is a flatbuffer and its samples. Each gives whether XNNPACK had a part, and results."""
    path = folder / "jobs.pickle"
    path.write_bytes(pickle.dumps(jobs))
    subprocess.run([*python, "-P", __file__, path], check=True, capture_output=True)
    return pickle.loads(path.read_bytes())


def run_file(flatbuffer, samples):
    interpreter = Interpreter(model_content=flatbuffer, num_threads=1)
    interpreter.allocate_tensors()
    results = []
    for sample in samples:
        for port, array in zip(interpreter.get_input_details(), sample, strict=True):
            interpreter.set_tensor(port["index"], array)
        interpreter.invoke()
        results.append(
            [interpreter.get_tensor(x["index"]) for x in interpreter.get_output_details()]
        )
    return any(each["op_name"] == "DELEGATE" for each in interpreter._get_ops_details()), results


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_bytes(pickle.dumps([run_file(*job) for job in pickle.loads(path.read_bytes())]))
