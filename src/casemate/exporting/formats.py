"""The export formats: how each is written, and loaded again for verification."""

import io
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import GraphModule

from casemate.errors import import_extra
from casemate.exporting.inference import NamedOutputs

FileRunner = Callable[..., NamedOutputs]

METADATA_KEY = "casemate.json"


@dataclass(frozen=True)
class ExportFormat:
    """A file format. `write` takes the graph, its metadata and the path; `packages` are extras."""

    file: str
    title: str
    write: Callable[[ExportedProgram, dict[str, Any], Path], None]
    open: Callable[[Path], FileRunner]
    packages: tuple[str, ...] = ()

    def require_packages(self) -> None:
        for package in self.packages:
            import_extra(package, "onnx")


def _write_pt2(program: ExportedProgram, description: dict[str, Any], path: Path) -> None:
    # torch's own writer reports a full disk as a RuntimeError without the cause.
    buffer = io.BytesIO()
    torch.export.save(program, buffer, extra_files={METADATA_KEY: json.dumps(description)})
    path.write_bytes(buffer.getbuffer())


def _open_pt2(path: Path) -> FileRunner:
    return torch.export.load(path).module()


def _write_onnx(program: ExportedProgram, description: dict[str, Any], path: Path) -> None:
    names: Any = {f"{side}_names": list(description[f"{side}s"]) for side in ("input", "output")}
    program = _rewrite_for_onnx(program)
    converted: Any = torch.onnx.export(program, dynamo=True, verbose=False, **names)
    graph = converted.model.graph
    for value in (*graph.inputs, *graph.outputs):
        value.shape = type(value.shape)(["batch", *value.shape[1:]])
    for node in graph.all_nodes():
        node.metadata_props.clear()
    converted.model.metadata_props[METADATA_KEY] = json.dumps(description)
    converted.save(path)


def _rewrite_for_onnx(program: ExportedProgram) -> ExportedProgram:
    """Decompose median (missing in ONNX), logsumexp (underflows) and active dropout (skipped)."""
    aten = torch.ops.aten
    rewrites: dict[Any, Callable[..., Any]] = {
        aten.kthvalue.default: _compute_kthvalue,
        aten.logsumexp.default: _compute_logsumexp,
        aten.median.dim: _compute_median,
        aten.native_dropout.default: _apply_dropout,
    }
    graphs = [graph for graph in program.graph_module.modules() if isinstance(graph, GraphModule)]
    for node in (node for graph in graphs for node in graph.graph.nodes):
        if node.target in rewrites or (node.target is aten.dropout.default and node.args[2]):
            return program.run_decompositions(rewrites)
    return program


def _compute_logsumexp(x: Tensor, dim: list[int], keepdim: bool = False) -> Tensor:
    maximum = x.amax(dim, keepdim=True)
    maximum = maximum.masked_fill(maximum.abs() == torch.inf, 0)
    total = (x - maximum).exp().sum(dim, keepdim=True).log() + maximum
    return total if keepdim else total.squeeze(dim)


def _compute_median(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, ...]:
    return _compute_kthvalue(x, (x.shape[dim] + 1) // 2, dim, keepdim)


def _compute_kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Any, ...]:
    smallest = x.topk(k, dim, largest=False)
    return tuple(t.narrow(dim, k - 1, 1) if keepdim else t.select(dim, -1) for t in smallest)


def _apply_dropout(x: Tensor, p: float, train: bool) -> tuple[Tensor, Tensor]:
    rate = p if train else 0
    keep_mask = torch.rand_like(x) >= rate
    return x * keep_mask / ((1 - rate) or 1), keep_mask


def _open_onnx(path: Path) -> FileRunner:
    runtime = import_extra("onnxruntime", "onnx")
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    session = runtime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def run_session(*arguments: Tensor) -> NamedOutputs:
        pairs = zip(session.get_inputs(), arguments, strict=False)
        results = session.run(None, {node.name: value.numpy() for node, value in pairs})
        names = [node.name for node in session.get_outputs()]
        return dict(zip(names, map(torch.from_numpy, results), strict=True))

    return run_session


FORMATS = {
    "pt2": ExportFormat("model.pt2", "torch.export", _write_pt2, _open_pt2),
    "onnx": ExportFormat(
        "model.onnx", "ONNX", _write_onnx, _open_onnx, ("onnx", "onnxscript", "onnxruntime")
    ),
}
