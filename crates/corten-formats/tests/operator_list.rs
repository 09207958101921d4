//! Keeps `docs/operators.md` equal to the importers' tables. Set `CORTEN_UPDATE_DOCS` to rewrite it.

use std::fs;

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/operators.md");
const HEAD: &str = "# Operators

What each importer takes. A model that needs anything else is refused when it is loaded, with a list of all that is
missing. To write this page from the code, run `CORTEN_UPDATE_DOCS=1 cargo test -p corten-formats`.
";

/// One format's `(family, operator)` pairs, as a table.
fn section(format: &str, operators: impl Iterator<Item = (&'static str, &'static str)>) -> String {
    let operators = Vec::from_iter(operators);
    let row = |family: &[(&str, &str)]| {
        let names = Vec::from_iter(family.iter().map(|(_, name)| format!("`{name}`")));
        format!("| {} | {} |\n", family[0].0, names.join(", "))
    };
    let rows: String = operators.chunk_by(|a, b| a.0 == b.0).map(row).collect();
    format!("\n## {format}\n\n{} operators.\n\n| Family | Operators |\n|---|---|\n{rows}", operators.len())
}

const LC0: &str = "
## Lc0

A network has no operators. [Its page](lc0.md#what-is-checked) lists the bodies and heads.
";

#[test]
fn the_page_lists_every_operator() {
    let page = [
        HEAD.to_owned(),
        section("ONNX", corten_formats::onnx::operators()),
        section("TFLite", corten_formats::tflite::operators()),
        section("Paddle", corten_formats::paddle::operators()),
        section("Arm NN", corten_formats::armnn::operators()),
        LC0.to_owned(),
    ]
    .concat();
    if std::env::var_os("CORTEN_UPDATE_DOCS").is_some() {
        fs::write(PAGE, &page).unwrap();
    }
    assert!(fs::read_to_string(PAGE).unwrap() == page, "the page is out of date: run with CORTEN_UPDATE_DOCS=1");
}
