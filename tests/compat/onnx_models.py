"""Models for both of ONNX Runtime's doors."""

from onnx import TensorProto, helper

from builders import difference, model_of


def described():
    """`difference`, with all that a model can state about itself."""
    model = difference()
    model.producer_version, model.domain, model.model_version = "2.5", "org.example", 12
    model.doc_string, model.graph.doc_string, model.ir_version = "Zoë's model", "a graph", 10
    helper.set_model_props(model, {"producer": "not the producer"})
    return model


def appending():
    """longer = [*list, x]"""
    model = model_of([helper.make_node("SequenceInsert", ["list", "x"], ["longer"])], {"x": ("float32", ["n", 3])}, {})
    model.graph.input.insert(0, helper.make_tensor_sequence_value_info("list", TensorProto.FLOAT, None))
    model.graph.output.append(helper.make_tensor_sequence_value_info("longer", TensorProto.FLOAT, None))
    model.ir_version = 10
    return model
