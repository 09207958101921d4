//! Text for a terminal.

use std::fmt;

/// Escapes control characters, as names come from files and must not steer the terminal.
pub(crate) fn printable(text: &str) -> String {
    text.chars()
        .map(|letter| if letter.is_control() { letter.escape_default().collect() } else { letter.to_string() })
        .collect()
}

/// Writes indented rows with their columns aligned.
pub(crate) fn table<const COLUMNS: usize>(
    f: &mut fmt::Formatter,
    rows: impl IntoIterator<Item = [String; COLUMNS]>,
) -> fmt::Result {
    let rows: Vec<_> = rows.into_iter().map(|row| row.map(|cell| printable(&cell))).collect();
    // One very long name should not push every other row off the screen.
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0).min(60);
    let widths: [usize; COLUMNS] = std::array::from_fn(width);
    for row in &rows {
        let cells = row.iter().zip(widths).filter(|&(_, width)| width > 0);
        let line: String = cells.map(|(cell, width)| format!("  {cell:width$}")).collect();
        writeln!(f, "{}", line.trim_end())?;
    }
    Ok(())
}

/// A [`table`] under a title, or nothing if there are no rows.
pub(crate) fn section<const COLUMNS: usize>(
    f: &mut fmt::Formatter,
    title: &str,
    rows: impl ExactSizeIterator<Item = [String; COLUMNS]>,
) -> fmt::Result {
    if rows.len() > 0 {
        writeln!(f, "{title}")?;
    }
    table(f, rows)
}

/// A number rounded to four significant digits, or to a whole number if it has more.
pub(crate) fn rounded(value: f64) -> String {
    match value.abs() {
        0.0 => "0".to_owned(),
        size @ 1e-3..1e7 => format!("{value:.*}", (3.0 - size.log10().floor()).max(0.0) as usize),
        _ => format!("{value:.3e}"),
    }
}
