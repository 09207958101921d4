//! Text for a terminal.

use std::fmt;

/// Escapes control characters, as names come from files and must not steer the terminal.
pub fn printable(text: &str) -> String {
    text.chars()
        .map(|letter| if letter.is_control() { letter.escape_default().collect() } else { letter.to_string() })
        .collect()
}

/// The start of a text that may be too long to show.
pub fn clipped(text: &str, most: usize) -> String {
    text.char_indices().nth(most).map_or_else(|| text.to_owned(), |(end, _)| format!("{}...", &text[..end]))
}

/// The first few of a list that may be long.
pub fn some_of(items: &[impl AsRef<str>], most: usize) -> String {
    let shown = Vec::from_iter(items.iter().take(most).map(AsRef::as_ref)).join(", ");
    if items.len() > most { format!("{shown} and {} more", items.len() - most) } else { shown }
}

/// Writes indented rows with their columns aligned.
pub fn table<const COLUMNS: usize>(
    f: &mut fmt::Formatter,
    rows: impl IntoIterator<Item = [String; COLUMNS]>,
) -> fmt::Result {
    aligned(f, rows, [false; COLUMNS])
}

fn aligned<const COLUMNS: usize>(
    f: &mut fmt::Formatter,
    rows: impl IntoIterator<Item = [String; COLUMNS]>,
    to_right: [bool; COLUMNS],
) -> fmt::Result {
    let rows: Vec<_> = rows.into_iter().map(|row| row.map(|cell| printable(&cell))).collect();
    // One very long name should not push every other row off the screen.
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0).min(60);
    let widths: [usize; COLUMNS] = std::array::from_fn(width);
    for row in &rows {
        let cells = row.iter().zip(widths).zip(to_right).filter(|&((_, width), _)| width > 0);
        let pad = |((cell, width), to_right)| match to_right {
            true => format!("  {cell:>width$}"),
            false => format!("  {cell:width$}"),
        };
        writeln!(f, "{}", cells.map(pad).collect::<String>().trim_end())?;
    }
    Ok(())
}

/// A [`table`] under a title, or nothing if there are no rows.
pub fn section<const COLUMNS: usize>(
    f: &mut fmt::Formatter,
    title: &str,
    rows: impl Iterator<Item = [String; COLUMNS]>,
) -> fmt::Result {
    let mut rows = rows.peekable();
    if rows.peek().is_some() {
        writeln!(f, "{title}")?;
    }
    table(f, rows)
}

/// A [`section`] with a head over each column that is not empty. A head that starts with `>` aligns it to the right.
pub fn headed<const COLUMNS: usize>(
    f: &mut fmt::Formatter,
    title: &str,
    heads: [&str; COLUMNS],
    rows: impl IntoIterator<Item = [String; COLUMNS]>,
) -> fmt::Result {
    let rows = Vec::from_iter(rows);
    if rows.is_empty() {
        return Ok(());
    }
    let head = |column: usize| match rows.iter().all(|row| row[column].is_empty()) {
        true => String::new(),
        false => heads[column].trim_start_matches('>').to_owned(),
    };
    let first = std::array::from_fn(head);
    writeln!(f, "{title}")?;
    aligned(f, [first].into_iter().chain(rows), heads.map(|head| head.starts_with('>')))
}

/// A number rounded to four significant digits, or to a whole number if it has more.
pub fn rounded(value: f64) -> String {
    match value.abs() {
        0.0 => "0".to_owned(),
        size @ 1e-3..1e7 => format!("{value:.*}", (3.0 - size.log10().floor()).max(0.0) as usize),
        _ => format!("{value:.3e}"),
    }
}

/// Such as `2.41 MB`, in powers of a thousand.
pub fn quantity(amount: f64, unit: &str) -> String {
    let power = (amount.max(1.0).log10() / 3.0).min(4.0) as usize;
    // An empty sum is a negative zero.
    let scaled = amount.abs() / 1e3f64.powi(power as i32);
    let decimals = if power == 0 { 0 } else { 2 - (scaled.log10() as usize).min(2) };
    format!("{scaled:.decimals$} {}{unit}", ["", "k", "M", "G", "T"][power])
}

/// Such as `1 step` or `3 steps`.
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
