//! Reads a FlexBuffers map, checking every offset. The `flexbuffers` crate panics on a damaged one.

use std::ffi::CStr;

const INT: u8 = 1;
const UINT: u8 = 2;
const FLOAT: u8 = 3;
const STRING: u8 = 5;
const INDIRECT_INT: u8 = 6;
const INDIRECT_FLOAT: u8 = 8;
const MAP: u8 = 9;
const VECTOR: u8 = 10;
const INTS: u8 = 11;
const FLOATS: u8 = 13;
/// From here on come two, three and four of each kind of number, with no stored length.
const TWO_INTS: u8 = 16;
const FOUR_FLOATS: u8 = 24;
const BOOL: u8 = 26;
const BOOLS: u8 = 36;

/// A place that holds a number, or the distance back to something.
#[derive(Clone, Copy)]
struct Slot<'a> {
    bytes: &'a [u8],
    start: usize,
    width: usize,
}

impl<'a> Slot<'a> {
    fn unsigned(self) -> Option<u64> {
        let bytes = self.take(self.width)?;
        Some(bytes.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    fn size(self) -> Option<usize> {
        self.unsigned()?.try_into().ok()
    }

    fn take(self, len: usize) -> Option<&'a [u8]> {
        self.bytes.get(self.start..)?.get(..len)
    }

    fn before(self, slots: usize) -> Option<Self> {
        Some(Self { start: self.start.checked_sub(slots * self.width)?, ..self })
    }

    fn follow(self, width: usize) -> Option<Self> {
        Some(Self { start: self.start.checked_sub(self.size()?)?, width, ..self }).filter(|_| is_width(width))
    }

    /// This slot and those after it, if there are so many.
    fn row(self, len: usize) -> Option<impl ExactSizeIterator<Item = Self>> {
        self.take(len.checked_mul(self.width)?)?;
        Some((0..len).map(move |index| Self { start: self.start + index * self.width, ..self }))
    }

    /// The items of a map or a mixed vector, whose tags come after them.
    fn tagged(self) -> Option<impl ExactSizeIterator<Item = Item<'a>>> {
        let len = self.before(1)?.size()?;
        let slots = self.row(len)?;
        let tags = Self { start: self.start + len * self.width, ..self }.take(len)?;
        Some(slots.zip(tags).map(|(slot, &tag)| Item { slot, tag }))
    }

    fn number(self, kind: u8) -> Option<f64> {
        let (bits, spare) = (self.unsigned()?, 64 - 8 * self.width);
        match (kind, self.width) {
            (INT, _) => Some(((bits << spare) as i64 >> spare) as f64),
            (FLOAT, 4) => Some(f32::from_bits(bits as u32).into()),
            (FLOAT, 8) => Some(f64::from_bits(bits)),
            (FLOAT, _) => None,
            _ => Some(bits as f64),
        }
    }
}

fn is_width(bytes: usize) -> bool {
    matches!(bytes, 1 | 2 | 4 | 8)
}

/// Each method gives `None` if the bytes are damaged.
#[derive(Clone, Copy)]
pub struct Item<'a> {
    slot: Slot<'a>,
    /// The kind, and in the low two bits the width of what the slot points at.
    tag: u8,
}

impl<'a> Item<'a> {
    pub fn root(bytes: &'a [u8]) -> Option<Self> {
        let (rest, &[tag, width]) = bytes.split_last_chunk()?;
        let end = Slot { bytes, start: rest.len(), width: width.into() };
        Some(Self { slot: end.before(1).filter(|slot| is_width(slot.width))?, tag })
    }

    fn kind(self) -> u8 {
        self.tag >> 2
    }

    fn target(self) -> Option<Slot<'a>> {
        self.slot.follow(1 << (self.tag & 3))
    }

    pub fn entries(self) -> Option<impl Iterator<Item = Option<(&'a str, Self)>>> {
        let values = self.target().filter(|_| self.kind() == MAP)?;
        let (keys, items) = (values.before(3)?.follow(values.before(2)?.size()?)?, values.tagged()?);
        Some(keys.row(items.len())?.zip(items).map(|(key, item)| {
            let rest = key.bytes.get(key.follow(1)?.start..)?;
            Some((CStr::from_bytes_until_nul(rest).ok()?.to_str().ok()?, item))
        }))
    }

    pub fn is_text(self) -> bool {
        self.kind() == STRING
    }

    pub fn text(self) -> Option<&'a str> {
        let first = self.target()?;
        str::from_utf8(first.take(first.before(1)?.size()?)?).ok()
    }

    /// Zero for what is no number.
    fn number(self) -> Option<f64> {
        match self.kind() {
            kind @ (INT | UINT | FLOAT | BOOL) => self.slot.number(kind),
            kind @ INDIRECT_INT..=INDIRECT_FLOAT => self.target()?.number(INT + kind - INDIRECT_INT),
            _ => Some(0.0),
        }
    }

    /// A single number is a list of one.
    pub fn numbers(self) -> Option<Vec<f64>> {
        let stored_len = || self.target()?.before(1)?.size();
        let (kind, len) = match self.kind() {
            VECTOR => return self.target()?.tagged()?.map(Self::number).collect(),
            BOOLS => (BOOL, stored_len()?),
            kind @ INTS..=FLOATS => (INT + kind - INTS, stored_len()?),
            kind @ TWO_INTS..=FOUR_FLOATS => (INT + (kind - TWO_INTS) % 3, usize::from(2 + (kind - TWO_INTS) / 3)),
            _ => return Some(vec![self.number()?]),
        };
        self.target()?.row(len)?.map(|slot| slot.number(kind)).collect()
    }
}

#[cfg(test)]
mod tests {
    use flexbuffers::{Builder, IndirectFloat, IndirectInt};

    use crate::flatbuffer::Options;

    fn written_by_the_crate(far: i64) -> Vec<u8> {
        let mut builder = Builder::default();
        let mut map = builder.start_map();
        map.push("far", far);
        map.push("flag", true);
        map.push("flags", &[true, false]);
        map.push("half", 0.5f32);
        map.push("indirect", IndirectInt(-70_000));
        map.push("many", &[1u16, 2, 3, 4, 500]);
        map.push("pair", &[-1i8, 2]);
        map.push("text", "SAME");
        map.push("triple", &[0.1f64, 0.2, 0.3]);
        let mut mixed = map.start_vector("mixed");
        mixed.push(-3);
        mixed.push(IndirectFloat(0.1));
        mixed.end_vector();
        map.end_map();
        builder.take_buffer()
    }

    #[test]
    fn every_kind_of_option_is_read_at_every_width() {
        for far in [-1, -300, 70_000, -1 << 40] {
            let options = Options::of_custom(&written_by_the_crate(far), &[]).unwrap();
            let names = ["far", "flag", "flags", "half", "indirect", "many", "pair", "triple", "mixed"];
            let wanted =
                [far as f64, 1., 1., 0., 0.5, -70_000., 1., 2., 3., 4., 500., -1., 2., 0.1, 0.2, 0.3, -3., 0.1];
            assert_eq!(names.map(|name| options.floats(name)).concat(), wanted);
            assert_eq!(options.text("text"), "SAME");
        }
    }

    #[test]
    fn any_change_of_one_byte_is_read_or_refused() {
        let sound = written_by_the_crate(1);
        let changes = (0..sound.len()).flat_map(|place| (0..=255).map(move |byte| (place, byte)));
        let refusals = changes.filter_map(|(place, byte)| {
            let damaged = [&sound[..place], &[byte], &sound[place + 1..]].concat();
            Options::of_custom(&damaged, &[]).err()
        });
        assert!(refusals.inspect(|error| assert!(error.to_string().contains("options are damaged"))).count() > 1000);
    }
}
