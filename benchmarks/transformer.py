"""Quantize a sentence encoder, and give the cosine of its embeddings to the float model's.

The model is Xenova/all-MiniLM-L6-v2, from the Hugging Face hub. The float embeddings come from
ONNX Runtime and ours from LiteRT, on padded sentences that calibration never saw. The peer is ONNX
Runtime's static quantizer, on the same samples. Needs huggingface_hub, and tokenizers 1.0 or later.
"""

import argparse
import random
import re
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import onnxruntime
from ai_edge_litert.interpreter import Interpreter
from huggingface_hub import hf_hub_download
from onnxruntime import quantization
from tokenizers import Padding, Tokenizer, Truncation

import requant

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
PEER_TYPES = {"int16": quantization.QuantType.QInt16, "int8": quantization.QuantType.QInt8}


def sentences(count):
    """English prose that every machine has: Python's language reference."""
    text = " ".join(" ".join(topics.values()).split())
    found = sorted(set(re.findall(r"(?<=\. )[A-Z][A-Za-z ,;'-]{20,400}\.", text)))
    return random.Random(0).sample(found, count)


def tokenize(texts, length):
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.truncation = Truncation(max_length=length)
    tokenizer.padding = Padding(length=length)
    encodings = tokenizer.compile().encode_batch(texts)
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    return {
        name: np.array([getattr(each, field) for each in encodings], np.int64)
        for name, field in fields.items()
    }


def one_by_one(tokens):
    for index in range(len(tokens["input_ids"])):
        yield {name: rows[index : index + 1] for name, rows in tokens.items()}


def embed(run, tokens):
    """As the model's authors do: the mean over the real tokens, at unit length."""
    states = np.concatenate([run(sample) for sample in one_by_one(tokens)])
    totals = (states * tokens["attention_mask"][..., None]).sum(1)
    return totals / np.linalg.norm(totals, axis=1, keepdims=True)


def on_onnxruntime(path):
    session = onnxruntime.InferenceSession(path)
    return lambda sample: session.run(None, sample)[0]


def by_requant(model, samples, activations, folder, effort):
    path = folder / "requant.tflite"
    shapes = {"input_ids": (1, samples["input_ids"].shape[1])}
    options = {"output_type": "float32", "effort": effort}
    if activations != "int8":  # Naming int8 would forbid a wider stream.
        options["activations"] = activations
    requant.quantize(model, samples, path, input_shape=shapes, **options)
    runner = Interpreter(str(path)).get_signature_runner()
    return path, lambda sample: runner(**sample)["last_hidden_state"]


def by_onnxruntime(model, samples, activations, folder, _effort):
    class Reader:
        remaining = one_by_one(samples)

        def get_next(self):
            return next(self.remaining, None)

    path, copy = folder / "peer.onnx", folder / "float.onnx"
    copy.write_bytes(model.read_bytes())  # the quantizer writes beside its input
    quantization.quantize_static(
        copy,
        path,
        Reader(),
        activation_type=PEER_TYPES[activations],
        extra_options={"UseQDQContribOps": True},
    )
    return path, on_onnxruntime(path)


QUANTIZERS = {"requant": by_requant, "onnxruntime": by_onnxruntime}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=64, help="tokens, with the padding")
    parser.add_argument("--samples", type=int, default=64, help="to calibrate on, and to score")
    parser.add_argument("--effort", default="default")
    parser.add_argument("--activations", nargs="+", choices=PEER_TYPES, default=list(PEER_TYPES))
    parser.add_argument("--quantizers", nargs="+", choices=QUANTIZERS, default=list(QUANTIZERS))
    args = parser.parse_args()

    model = Path(hf_hub_download(REPOSITORY, "onnx/model.onnx"))
    texts = sentences(2 * args.samples)
    samples, held_out = (tokenize(texts[half::2], args.length) for half in (0, 1))
    expected = embed(on_onnxruntime(model), held_out)
    print("| Quantizer | Activations | Mean cosine | Worst | MB | Seconds |\n" + "|---" * 6 + "|")
    for activations in args.activations:
        for name in args.quantizers:
            with tempfile.TemporaryDirectory() as folder:
                start = time.perf_counter()
                path, run = QUANTIZERS[name](model, samples, activations, Path(folder), args.effort)
                seconds, megabytes = time.perf_counter() - start, path.stat().st_size / 1e6
                cosines = (embed(run, held_out) * expected).sum(1)
            figures = (
                f"{cosines.mean():.4f} | {cosines.min():.4f} | {megabytes:.1f} | {seconds:.0f}"
            )
            print(f"| {name} | {activations} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
