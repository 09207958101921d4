fn main() {
    // Lets a plain `cargo build` link on macOS, where Python's symbols must be left for the interpreter to supply.
    pyo3_build_config::add_extension_module_link_args();
    // TFLite closes a delegate's library when it has done with it, while the pool's threads still wait inside.
    if std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|system| system == "linux") {
        println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    }
}
