"""ONNX Runtime's own int8 of a graph, as a peer to time."""

import logging
import tempfile
from pathlib import Path

import onnx_ir as ir

from leanlstm.formats.onnx.protos import from_proto, parse, serialised
from leanlstm.formats.onnx.session import Session


def quantised_session(model: ir.Model, threads: int) -> Session:
    """Its convolutions stay in float32, where they mostly run faster. Raises ValueError if there can be none."""
    quiet = logging.root.manager.disable
    logging.disable(logging.WARNING)  # the quantiser gives advice through the root logger
    try:
        from onnxruntime.quantization import quantize_dynamic

        with tempfile.TemporaryDirectory() as folder:
            source, result = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
            source.write_bytes(serialised(model))
            options = {"per_channel": True, "reduce_range": True, "extra_options": {"EnableSubgraph": True}}
            quantize_dynamic(source, result, ["LSTM", "MatMul"], **options)
            return Session(from_proto(parse(result.read_bytes())), threads=threads)
    except Exception as error:  # it raises all kinds
        raise ValueError(str(error).partition("\n")[0] or type(error).__name__) from None
    finally:
        logging.disable(quiet)
