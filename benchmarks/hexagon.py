"""How near the two Hexagon targets come to their judges, on the corpus in REQUANT_CORPUS.

hexagon-nn: how often the simulated ResNet-8 has LiteRT's top class on CIFAR-10.
qnn: how far ONNX Runtime's CPU and the HTP emulator are from what `requant run` predicts.
"""

import argparse
import os
import tempfile
from pathlib import Path

import numpy as np

import requant
from requant.runtime.external import ExternalRuntime
from requant.targets.qnn.verify import evaluate_on_cpu, evaluate_on_htp

CORPUS = Path(os.environ.get("REQUANT_CORPUS", "."))

QNN_MODELS = {
    "resnet8_cifar10": ("cifar10", {}),
    "kws_dscnn": ("kws", {}),
    "mobilenet_v1_025_224": ("imagenet", {"mean": 127.5, "std": 127.5}),
}


def only(outputs):
    (array,) = outputs.values()
    return array.reshape(len(array), -1).astype(int)


def hexagon_nn(scratch):
    model = CORPUS / "models/resnet8_cifar10_ref_int8.tflite"
    samples = np.load(CORPUS / "samples/cifar10/eval.npz")
    requant.convert(model, scratch / "resnet8", target="hexagon-nn")
    pictures = samples["x"].astype(np.float32)
    litert, simulated = (
        only(requant.Executor(each).run(pictures)).argmax(1)
        for each in (model, scratch / "resnet8")
    )
    labels = samples["y"].ravel()
    print(
        f"hexagon-nn, {len(labels)} pictures: the same class {np.mean(litert == simulated):.2%}; "
        f"top-1 {np.mean(simulated == labels):.2%}, and {np.mean(litert == labels):.2%} on LiteRT"
    )


def qnn(scratch, count):
    print("| Model | Bits | Runtime | RMS | Largest | Same class |")
    for name, (folder, scaling) in QNN_MODELS.items():
        samples = np.load(CORPUS / f"samples/{folder}/calib.npz")["x"].astype(np.float32)
        samples = (samples - scaling.get("mean", 0)) / scaling.get("std", 1)
        for bits in (8, 16):
            path, options = (
                scratch / "model.onnx",
                {"activations": f"int{bits}", "effort": "minmax"},
            )
            requant.quantize(CORPUS / f"models/{name}.tflite", samples[:64], path, **options)
            graph = requant.load(path, keep_layout=True).graph()
            ((port, x),) = graph.inputs.items()
            codes = x.quantization.quantize(samples[:count].transpose(0, 3, 1, 2), x.dtype)
            ours = only(requant.Executor(path, keep_layout=True).run(codes))
            for runtime, evaluate in {"CPU": evaluate_on_cpu, "HTP": evaluate_on_htp}.items():
                ports = graph.input_types, graph.output_types
                external = ExternalRuntime(evaluate, path.read_bytes(), *ports)
                theirs = only(external.run({port: codes[:, None]}))
                gap, same = np.abs(ours - theirs), np.sum(ours.argmax(1) == theirs.argmax(1))
                rms = np.sqrt(np.mean(gap**2))
                print(f"| {name} | {bits} | {runtime} | {rms:.2f} | {gap.max()} | {same} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=16, help="samples for each qnn model")
    count = parser.parse_args().count
    with tempfile.TemporaryDirectory() as scratch:
        hexagon_nn(Path(scratch))
        qnn(Path(scratch), count)


if __name__ == "__main__":
    main()
