fn main() -> std::process::ExitCode {
    corten_cli::main(std::env::args_os().skip(1)).into()
}
