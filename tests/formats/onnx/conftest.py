from tests.helpers.needs import need_package

need_package("onnx")
need_package("onnxruntime")
