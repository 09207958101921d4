//! Files that people take for models.

const SIGNATURES: &[(&[u8], &str)] = &[
    (b"version https://git-lfs", "a Git LFS pointer, not the model: fetch the model with `git lfs pull`"),
    (b"/annex/objects/", "a git-annex pointer, not the model: fetch the model with `git annex get`"),
    (b"PK\x03\x04", "a zip archive, as PyTorch and Keras checkpoints are: unpack it, or export the model to ONNX"),
    (b"\x80\x02", "a Python pickle, as old PyTorch checkpoints are: export the model to ONNX"),
    (b"\x80\x04", "a Python pickle: export the model to ONNX"),
    (b"\x80\x05", "a Python pickle: export the model to ONNX"),
    (b"\x89HDF", "an HDF5 file, as old Keras checkpoints are: export the model to ONNX or TFLite"),
    (b"GGUF", "a GGUF file, which holds weights but no graph: use an ONNX export of the model"),
    (b"\x93NUMPY", "a NumPy array, not a model"),
    (b"\x89PNG", "a PNG picture, not a model"),
    (b"\xff\xd8\xff", "a JPEG picture, not a model"),
    (b"\x1f\x8b", "compressed with gzip: unpack it first"),
    (b"\xfd7zXZ", "compressed with xz: unpack it first"),
    (b"\x28\xb5\x2f\xfd", "compressed with zstd: unpack it first"),
];

/// What the file is, if it is plainly no model.
pub(crate) fn describe(file: &[u8]) -> Option<&'static str> {
    let head = &file[..file.len().min(512)];
    let text = head.strip_prefix(b"\xef\xbb\xbf").unwrap_or(head).trim_ascii_start();
    let is_text = text.iter().all(|byte| !byte.is_ascii_control() || byte.is_ascii_whitespace());
    let signed = SIGNATURES.iter().find(|(signature, _)| head.starts_with(signature));
    Some(match (head, text) {
        ([], _) => "empty",
        _ if let Some((_, what)) = signed => what,
        ([_, _, _, _, 0, 0, 0, 0, b'{', ..], _) => {
            "a safetensors file, which holds weights but no graph: use an ONNX export of the model"
        }
        (_, [b'<', ..]) if is_text => "an HTML or XML page, not a model: download the file itself, not its web page",
        (_, [b'{' | b'[', ..]) if is_text => "JSON text, not a model",
        _ if is_text => "plain text, not a model",
        _ => return None,
    })
}
