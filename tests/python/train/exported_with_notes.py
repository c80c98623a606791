"""A model as PyTorch's exporter writes it. As a script, under release 0.1.0, it wrote the fixture of a trained mask."""

from pathlib import Path

from onnx import helper

import ferrule
from support import node, normal, onnx_model, tensor


def exported_with_notes():
    nodes = [node("MatMul", ["x", "val_1"], "product"), node("Add", ["product", "mask"], "y")]
    weights = {"val_1": normal(4, 4), "mask": normal(4, seed=1)}
    model = onnx_model(nodes, [tensor("x", ["batch", 4])], [tensor("y", ["batch", 4])], weights)
    signature = "p_fc_weight: PARAMETER target='fc.weight'\nx: USER_INPUT"
    helper.set_metadata_props(model.graph, {"pkg.torch.export.ExportedProgram.graph_signature": signature})
    for name, sources in {"val_1": ["fc.weight"], "mask": ["full", "val_0"]}.items():
        model.graph.value_info.append(tensor(name, weights[name].shape))
        helper.set_metadata_props(model.graph.value_info[-1], {"pkg.onnxscript.optimizer.folded_from": str(sources)})
    return model


if __name__ == "__main__":
    trainer = ferrule.Trainer(exported_with_notes(), "mse")
    for _ in range(3):
        trainer.step(normal(5, 4), normal(5, 4, seed=1))
    trainer.save(Path(__file__).parents[2] / "fixtures" / "trained-constants-1.safetensors")
