//! An operator's options, copied out of the file under their names.

use corten_ir::{Result, error};

use super::Table;
use super::flexible::Item;

/// One field of an options table. An operator lists its own in the order of their numbers.
#[derive(Clone, Copy, PartialEq)]
pub enum Field {
    /// A flag or an enumeration.
    Byte(&'static str),
    Int(&'static str),
    Float(&'static str),
    Ints(&'static str),
    Floats(&'static str),
    Text(&'static str),
    Unused,
}

/// A single number is a list of one.
enum Setting {
    Numbers(Vec<f64>),
    Text(String),
}

/// As in the file, an option that is absent is zero or empty.
#[derive(Default)]
pub struct Options(Vec<(String, Setting)>);

fn numbers<T: Into<f64>>(numbers: impl IntoIterator<Item = T>) -> Setting {
    Setting::Numbers(numbers.into_iter().map(Into::into).collect())
}

impl FromIterator<(&'static str, Vec<f64>)> for Options {
    fn from_iter<I: IntoIterator<Item = (&'static str, Vec<f64>)>>(options: I) -> Self {
        Self(options.into_iter().map(|(name, numbers)| (name.to_owned(), Setting::Numbers(numbers))).collect())
    }
}

impl Options {
    pub fn of_table(table: Table, fields: &[Field]) -> Result<Self> {
        let mut options = Self::default();
        for (number, field) in fields.iter().enumerate() {
            let (name, setting) = match *field {
                Field::Byte(name) => (name, numbers(table.optional::<i8>(number)?)),
                Field::Int(name) => (name, numbers(table.optional::<i32>(number)?)),
                Field::Float(name) => (name, numbers(table.optional::<f32>(number)?)),
                Field::Ints(name) => (name, numbers(table.numbers::<i32>(number)?)),
                Field::Floats(name) => (name, numbers(table.numbers::<f32>(number)?)),
                Field::Text(name) => (name, Setting::Text(table.text(number)?)),
                Field::Unused => continue,
            };
            options.0.push((name.to_owned(), setting));
        }
        Ok(options)
    }

    /// A custom operator's options are a C struct of its `fields`, or a FlexBuffers map if it lists none.
    pub fn of_custom(bytes: &[u8], fields: &[Field]) -> Result<Self> {
        let damaged = || error!(Model, "its options are damaged");
        if bytes.is_empty() || !fields.is_empty() {
            let names = fields.iter().filter_map(|field| if let Field::Int(name) = field { Some(name) } else { None });
            let entry = |(number, name): (usize, &&str)| {
                Ok((name.to_string(), numbers([super::read::<i32>(bytes, 4 * number).map_err(|_| damaged())?])))
            };
            return names.enumerate().map(entry).collect::<Result<_>>().map(Self);
        }
        Self::of_map(bytes).ok_or_else(damaged)
    }

    fn of_map(bytes: &[u8]) -> Option<Self> {
        // Entries may share a key or a value, so their lengths are held to what the bytes could give apart.
        let mut left = bytes.len();
        let entry = |entry: Option<(&str, Item)>| {
            let (name, item) = entry?;
            let (len, setting) = match item.is_text() {
                true => item.text().map(|text| (text.len(), Setting::Text(text.to_owned())))?,
                false => item.numbers().map(|numbers| (numbers.len(), Setting::Numbers(numbers)))?,
            };
            left = left.checked_sub(len + name.len() + 1)?;
            Some((name.to_owned(), setting))
        };
        Item::root(bytes)?.entries()?.map(entry).collect::<Option<_>>().map(Self)
    }

    fn setting(&self, name: &str) -> Option<&Setting> {
        self.0.iter().find_map(|(own, setting)| (own == name).then_some(setting))
    }

    pub fn floats(&self, name: &str) -> &[f64] {
        if let Some(Setting::Numbers(numbers)) = self.setting(name) { numbers } else { &[] }
    }

    pub fn ints(&self, name: &str) -> Vec<i64> {
        self.floats(name).iter().map(|&number| number as i64).collect()
    }

    pub fn float(&self, name: &str) -> f64 {
        self.floats(name).first().copied().unwrap_or(0.0)
    }

    pub fn int_or(&self, name: &str, default: i64) -> i64 {
        self.floats(name).first().map_or(default, |&number| number as i64)
    }

    pub fn int(&self, name: &str) -> i64 {
        self.int_or(name, 0)
    }

    /// The options `name_d`, `name_h` and `name_w`, or the last `rank` of them.
    pub fn per_axis(&self, name: &str, rank: usize, default: i64) -> Vec<usize> {
        let axes = ["d", "h", "w"].into_iter().skip(3usize.saturating_sub(rank));
        axes.map(|axis| self.int_or(&format!("{name}_{axis}"), default) as u32 as usize).collect()
    }

    pub fn flag(&self, name: &str) -> bool {
        self.int(name) != 0
    }

    pub fn text(&self, name: &str) -> &str {
        if let Some(Setting::Text(text)) = self.setting(name) { text } else { "" }
    }
}
