//! A TFLite file, with its metadata and each of its signatures.

#![cfg_attr(fuzzing, no_main)]

use std::path::Path;
use std::sync::Arc;

use corten::{Model, Result};
use corten_fuzz::{Small, no_neighbours, options, run};

/// The reference backend gets LiteRT's integer arithmetic and the others get floats, so both are lowered.
fn load_and_run(file: &[u8]) -> Result<()> {
    let parse = || corten_formats::parse(Arc::new(file.to_vec()), Path::new("model"), &no_neighbours);
    let (exact, source) = (parse()?, parse()?);
    let signatures = source.signatures().into_iter().take(3).map(|(_, signature)| (signature, options()));
    let ways = [(exact, options().with_backends(["reference"])), (source, options())].into_iter().chain(signatures);
    let outcomes = ways.map(|(source, options)| run(&Model::from_source(Box::new(Small(source)), &options)?));
    outcomes.fold(Ok(()), Result::and)
}

corten_fuzz::target!(|bytes| load_and_run(bytes));
