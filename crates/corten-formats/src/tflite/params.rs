//! An operator's options as a running interpreter holds them: a C struct, mostly of the file's fields in their order.

use std::ops::Range;

use corten_ir::{Element, Result, bail};

use super::ops::Operator;
use crate::flatbuffer::{self, Field, Options};

/// A list has room for this many integers, and its length follows them.
const LONGEST_LIST: usize = 8;

#[derive(Clone, Copy)]
enum Member {
    Flag,
    Int,
    Float,
    /// An enumeration of "unknown", then the file's two values.
    Either,
    List,
}

fn members(operator: &Operator) -> Result<Vec<(&'static str, Member)>> {
    let fields = match (operator.name, operator.fields) {
        ("CONV_3D" | "CONV_3D_TRANSPOSE", fields) => [0, 2, 3, 1, 6, 7, 5, 4].map(|number| fields[number]).to_vec(),
        ("RESIZE_BILINEAR", fields) => fields[2..].to_vec(),
        (_, fields) => fields.to_vec(),
    };
    let member = |field| {
        Ok(match field {
            Field::Byte(name @ ("valid" | "symmetric")) => (name, Member::Either),
            Field::Byte(name @ ("activation" | "shuffled" | "basic")) | Field::Int(name) => (name, Member::Int),
            Field::Byte(name) => (name, Member::Flag),
            Field::Float(name) => (name, Member::Float),
            Field::Ints(name) => (name, Member::List),
            Field::Unused if operator.name.ends_with("LSTM") => ("", Member::Flag),
            Field::Unused => ("", Member::Int),
            Field::Floats(_) | Field::Text(_) => bail!(Unsupported, "its options lie behind a pointer"),
        })
    };
    fields.into_iter().map(member).collect()
}

fn layout(operator: &Operator) -> Result<Vec<(&'static str, Member, Range<usize>)>> {
    let mut end = 0usize;
    let place = |(name, member)| {
        let (start, len) = match member {
            Member::Flag => (end, 1),
            Member::List => (end.next_multiple_of(4), 4 * (LONGEST_LIST + 1)),
            _ => (end.next_multiple_of(4), 4),
        };
        end = start + len;
        (name, member, start..end)
    };
    Ok(members(operator)?.into_iter().map(place).collect())
}

/// How many bytes of the struct [`read`] needs.
pub fn len(operator: &Operator) -> usize {
    layout(operator).ok().and_then(|mut members| members.pop()).map_or(0, |(_, _, place)| place.end)
}

pub fn read(operator: &Operator, params: &[u8]) -> Result<Options> {
    let option = |(name, member, place): (_, _, Range<usize>)| {
        let bytes = flatbuffer::bytes(params, place.start, place.len())?;
        let int = |number: usize| i32::read(&bytes[4 * number..][..4]);
        let numbers = match member {
            Member::Flag => vec![bytes[0].into()],
            Member::Int => vec![int(0).into()],
            Member::Float => vec![f32::read(bytes).into()],
            Member::Either => vec![(int(0) == 2).into()],
            Member::List => {
                (0..LONGEST_LIST).take(int(LONGEST_LIST) as usize).map(|number| int(number).into()).collect()
            }
        };
        Ok((name, numbers))
    };
    layout(operator)?.into_iter().map(option).collect()
}
