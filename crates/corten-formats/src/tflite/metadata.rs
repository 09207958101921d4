//! What a file says about itself.

use corten_ir::Result;

use super::tensors::buffer_extent;
use crate::flatbuffer::{File, Table};

/// The description, the entries that are text, and how the first input is to be normalised.
pub fn read(root: &Table, buffers: &[Table]) -> Result<Vec<(String, String)>> {
    let (mut metadata, mut is_normalized) = (vec![("description".to_owned(), root.text(3)?)], false);
    for entry in root.tables(6)? {
        let Some(buffer) = buffers.get(entry.number::<u32>(1)? as usize) else { continue };
        let (name, bytes) = (entry.text(0)?, buffer.take(buffer_extent(buffer)?)?);
        if name == "TFLITE_METADATA" && !std::mem::replace(&mut is_normalized, true) {
            // It is only advice, so a model whose metadata is damaged still runs.
            metadata.extend(normalization(&File::new(bytes)).unwrap_or_default());
        }
        metadata.push((name, str::from_utf8(bytes).unwrap_or_default().trim_end_matches('\0').to_owned()));
    }
    metadata.retain(|(_, text)| !text.is_empty() && !text.contains('\0'));
    Ok(metadata)
}

/// The mean and deviation by which the first input's levels, from 0 to 255, are to be normalised.
fn normalization(metadata: &File) -> Result<Vec<(String, String)>> {
    const NORMALIZATION: u8 = 1;
    let Some(&subgraph) = metadata.root()?.tables(3)?.first() else { return Ok(Vec::new()) };
    let Some(&input) = subgraph.tables(2)?.first() else { return Ok(Vec::new()) };
    let mut entries = Vec::new();
    for unit in input.tables(4)? {
        let (NORMALIZATION, Some(options)) = (unit.number::<u8>(0)?, unit.table(1)?) else { continue };
        for (field, key) in ["input_mean", "input_std"].into_iter().enumerate() {
            let numbers = Vec::from_iter(options.numbers::<f32>(field)?.iter().map(f32::to_string));
            entries.push((key.to_owned(), numbers.join(",")));
        }
    }
    Ok(entries)
}
