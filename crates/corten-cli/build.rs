//! Finds the model for the feature `embed`.

use std::env;
use std::path::{Path, PathBuf};

fn main() {
    println!("cargo::rerun-if-env-changed=CORTEN_EMBED");
    if env::var_os("CARGO_FEATURE_EMBED").is_none() {
        return;
    }
    // Cargo does not say where it was started, so a relative path starts from the checkout.
    let checkout = Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).expect("the crate is in crates/");
    let path = checkout.join(env::var_os("CORTEN_EMBED").map(PathBuf::from).unwrap_or_else(|| {
        println!("cargo::warning=CORTEN_EMBED names no model, so the example is built in");
        "examples/shapes/model.onnx".into()
    }));
    match path.to_str().filter(|_| path.is_file()) {
        Some(path) => println!("cargo::rustc-env=CORTEN_EMBEDDED={path}"),
        None => println!("cargo::error=CORTEN_EMBED names {}, which is not a file", path.display()),
    }
}
