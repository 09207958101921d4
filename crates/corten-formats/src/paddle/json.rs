//! The fields of PIR's JSON that Corten reads. Those whose form depends on another field stay text until they are needed.

use corten_ir::{Result, error};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::program;

pub fn parse<'a, T: Deserialize<'a>>(json: &'a str) -> Result<T> {
    serde_json::from_str(json).map_err(|cause| match cause.to_string().starts_with("recursion limit") {
        true => error!(Model, "the Paddle file nests its JSON over 128 deep, which is about 20 blocks"),
        false => program::damaged(cause),
    })
}

/// A list that may be absent.
pub fn list<'a, T: Deserialize<'a>>(json: Option<&'a RawValue>) -> Result<Vec<T>> {
    json.map_or(Ok(Vec::new()), |json| parse(json.get()))
}

#[derive(Deserialize)]
pub struct File<'a> {
    pub base_code: BaseCode,
    /// A [`Program`], unless the version is too new.
    #[serde(borrow)]
    pub program: &'a RawValue,
}

#[derive(Deserialize)]
pub struct BaseCode {
    pub version: i64,
}

#[derive(Deserialize)]
pub struct Program<'a> {
    #[serde(borrow)]
    pub regions: Vec<Region<'a>>,
}

#[derive(Deserialize)]
pub struct Region<'a> {
    #[serde(borrow)]
    pub blocks: Vec<Block<'a>>,
}

#[derive(Default, Deserialize)]
pub struct Block<'a> {
    #[serde(default)]
    pub args: Vec<Value>,
    #[serde(borrow)]
    pub ops: Vec<Operator<'a>>,
}

#[derive(Deserialize)]
pub struct Operator<'a> {
    #[serde(rename = "#")]
    pub name: String,
    #[serde(rename = "I", default)]
    pub operands: Vec<Value>,
    /// A list of [`Value`]s. A parameter has one, with no list.
    #[serde(rename = "O", borrow)]
    pub results: Option<&'a RawValue>,
    /// A list of [`Attribute`]s. A parameter has three flags and its name.
    #[serde(rename = "A", borrow)]
    pub attributes: Option<&'a RawValue>,
    #[serde(default, borrow)]
    pub regions: Vec<Region<'a>>,
}

#[derive(Deserialize)]
pub struct Value {
    #[serde(rename = "%", alias = "#")]
    pub number: i64,
}

/// A result that is a tensor.
#[derive(Deserialize)]
pub struct Declared<'a> {
    #[serde(rename = "%")]
    pub number: i64,
    /// Its data is a list that starts with the element type and the sizes.
    #[serde(rename = "TT", borrow)]
    pub ty: Tagged<'a>,
}

#[derive(Deserialize)]
pub struct Attribute<'a> {
    #[serde(rename = "N")]
    pub name: String,
    #[serde(rename = "AT", borrow)]
    pub value: Tagged<'a>,
}

/// A type, or an attribute's value.
#[derive(Deserialize)]
pub struct Tagged<'a> {
    #[serde(rename = "#", default)]
    pub kind: &'a str,
    #[serde(rename = "D", borrow)]
    pub data: Option<&'a RawValue>,
    /// JSON has no infinities and no NaN, so those are spelled out here.
    #[serde(rename = "VD")]
    spelled: Option<&'a str>,
}

impl<'a> Tagged<'a> {
    /// The text of its data, or of the number that is spelled out.
    pub fn content(&self) -> &'a str {
        self.spelled.or(self.data.map(RawValue::get)).unwrap_or_default()
    }
}
