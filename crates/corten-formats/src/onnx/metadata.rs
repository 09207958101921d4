//! What a file states about itself.

use super::proto::{self, domain};

/// What the format has fields for, ending with `opset`, and then the author's own entries.
pub fn of(model: &proto::Model, graph: &proto::Graph) -> Vec<(String, String)> {
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    let stated = [
        ("producer", model.producer_name.clone()),
        ("producer_version", model.producer_version.clone()),
        ("domain", text(&model.domain)),
        ("model_version", if model.model_version == 0 { String::new() } else { model.model_version.to_string() }),
        ("description", text(&model.doc_string)),
        ("graph_name", text(&graph.name)),
        ("graph_description", text(&graph.doc_string)),
    ];
    let opsets = model.opset_import.iter().map(|opset| format!("{} {}", domain(&opset.domain), opset.version));
    let opsets: Vec<String> = opsets.map(|opset| opset.trim().to_owned()).collect();
    let stated = stated.into_iter().filter(|(_, value)| !value.is_empty()).chain([("opset", opsets.join(", "))]);
    let custom = model.metadata_props.iter().map(|entry| (text(&entry.key), text(&entry.value)));
    stated.map(|(key, value)| (key.to_owned(), value)).chain(custom).collect()
}
