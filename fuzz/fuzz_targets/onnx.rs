//! An ONNX file. Whatever it names as external data is the file itself again.

#![cfg_attr(fuzzing, no_main)]

use std::sync::Arc;

corten_fuzz::target!(|bytes| {
    corten_formats::aligned("ONNX", false, bytes);
    let _ = corten_formats::onnx::parse_tensor(Arc::new(bytes.to_vec()));
    corten_fuzz::load_and_run(bytes, &|_| Ok(Arc::new(bytes.to_vec())))
});
