fn main() {
    let arguments = match std::env::var("CARGO_CFG_TARGET_OS").as_deref() {
        // The pool's threads wait inside the library, so `dlclose` must not unmap it.
        Ok("linux" | "android") => "-soname,libcorten.so,-z,nodelete",
        Ok("macos") => "-install_name,@rpath/libcorten.dylib",
        _ => return,
    };
    println!("cargo::rustc-cdylib-link-arg=-Wl,{arguments}");
}
