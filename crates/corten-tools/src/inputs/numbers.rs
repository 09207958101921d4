//! Tensors as text, which Arm NN's ExecuteNetwork reads and writes: numbers with no shape.

use corten::{Extent, Port, Result, Scalar};
use corten_ir::{bail, ensure};

use crate::text::clipped;

/// Each tensor's name, if it has one, and its numbers. A line such as `NAME, Float32 : 1 2 3` starts a new tensor.
pub(super) fn parse(text: &str) -> Result<Vec<(Option<String>, Vec<Scalar>)>> {
    let mut tensors = vec![(None, Vec::new())];
    let lines = (1..).zip(text.trim_start_matches('\u{feff}').lines());
    for (number, mut line) in lines.filter(|(_, line)| !line.starts_with('#')) {
        let head = line.rsplit_once(" : ").and_then(|(head, rest)| Some((head.rsplit_once(", ")?, rest)));
        if let Some(((name, _), rest)) = head.filter(|((_, dtype), _)| dtype.starts_with(char::is_alphabetic)) {
            tensors.push((Some(name.to_owned()), Vec::new()));
            line = rest;
        }
        // Passing over an empty cell would move every later number up.
        let has_gap = line.match_indices(',').any(|(at, _)| line[at + 1..].trim_start().starts_with(','));
        ensure!(!has_gap, Input, "it is text, but line {number} has no number between two commas");
        let numbers = &mut tensors.last_mut().expect("there is one from the start").1;
        for word in line.split(|letter: char| letter.is_whitespace() || ",:[]".contains(letter)) {
            match word.parse().map(Scalar::Int).or_else(|_| word.parse::<f64>().map(Scalar::from)) {
                Ok(scalar) => numbers.push(scalar),
                Err(_) if word.is_empty() => {}
                Err(_) => bail!(Input, "it is text, but {:?} in line {number} is not a number", clipped(word, 30)),
            }
        }
    }
    tensors.retain(|(_, numbers)| !numbers.is_empty());
    ensure!(!tensors.is_empty(), Input, "it is text with no numbers in it");
    Ok(tensors)
}

/// The shape in which `count` numbers fill `port`.
pub(super) fn shape_for(port: &Port, count: usize) -> Result<Vec<usize>> {
    let sizes: Option<Vec<_>> = port.shape.as_ref().map(|shape| shape.iter().map(Extent::as_fixed).collect());
    let Some(sizes) = sizes.filter(|sizes| sizes.iter().filter(|size| size.is_none()).count() <= 1) else {
        bail!(Input, "text has no shape: give one for its {count} numbers with --shape");
    };
    let known = sizes.iter().flatten().fold(1usize, |product, &size| product.saturating_mul(size));
    match sizes.contains(&None) {
        true => ensure!(count.is_multiple_of(known), Input, "the file has {count} numbers, not a multiple of {known}"),
        false => ensure!(count == known, Input, "the file has {count} numbers, not {known}"),
    }
    Ok(sizes.iter().map(|size| size.unwrap_or(count / known)).collect())
}
