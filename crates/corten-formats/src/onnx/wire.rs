//! How an ONNX file's messages nest, for walking it without decoding it.

use corten_ir::{Result, limits};

use crate::protobuf::{Field, fields};

/// The messages that may hold weights or other messages, in any number.
#[derive(Clone, Copy, PartialEq)]
pub enum Message {
    Model,
    Function,
    Graph,
    Node,
    Attribute,
    Sparse,
    Tensor,
    Elements,
}

impl Message {
    /// What one of its fields holds.
    pub fn field(self, number: u32) -> Option<Self> {
        Some(match (self, number) {
            (Self::Model, 25) => Self::Function,
            (Self::Model, 7) | (Self::Attribute, 6) => Self::Graph,
            (Self::Graph, 1) | (Self::Function, 7) => Self::Node,
            (Self::Node, 5) | (Self::Function, 11) => Self::Attribute,
            (Self::Graph, 15) | (Self::Attribute, 22) => Self::Sparse,
            (Self::Graph | Self::Attribute, 5) | (Self::Sparse, 1 | 2) => Self::Tensor,
            (Self::Tensor, 4 | 9 | 10) => Self::Elements,
            _ => return None,
        })
    }
}

/// As deep as the decoder goes.
pub const DEEPEST: usize = 100;

/// Fails if decoding would take far more memory than the file's size. Damage is left for the decoder to report.
pub fn check(message: Message, bytes: &[u8]) -> Result<()> {
    fn count(message: Message, bytes: &[u8], depth: usize, total: &mut usize) -> Result<()> {
        for Field { number, contents, .. } in fields(bytes) {
            let Some(contents) = contents else { continue };
            *total += 1;
            limits::FIELDS.check(*total)?;
            if let Some(inner) = message.field(number).filter(|&inner| inner != Message::Elements && depth < DEEPEST) {
                count(inner, contents, depth + 1, total)?;
            }
        }
        Ok(())
    }
    count(message, bytes, 0, &mut 0)
}
