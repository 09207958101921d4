//! A Paddle model: its graph in either form, then a line that says so, then its weights.

#![cfg_attr(fuzzing, no_main)]

use std::sync::Arc;

const DIVIDER: &[u8] = b"\nweights\n";

corten_fuzz::target!(|bytes| {
    let divider = bytes.windows(DIVIDER.len()).rposition(|window| window == DIVIDER);
    let (graph, weights) = divider.map_or((bytes, bytes), |at| (&bytes[..at], &bytes[at + DIVIDER.len()..]));
    corten_formats::aligned("Paddle", true, weights);
    corten_fuzz::load_and_run(graph, &|_| Ok(Arc::new(weights.to_vec())))
});
