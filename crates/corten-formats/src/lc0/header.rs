//! What kind of network a file holds, once the habits of older writers are undone.

use corten_ir::{Formula, Math, Result, Unary, Value, bail};

use super::proto::{Codes, Weights};
use crate::layers::activations::{elu, mish};

#[derive(Clone, Copy)]
pub enum Activation {
    None,
    Relu,
    SquaredRelu,
    Mish,
    Selu,
    Plain(Unary),
}

impl Activation {
    /// `None` asks for the surrounding layers' activation.
    fn numbered(code: i32) -> Result<Option<Self>> {
        Ok(Some(match code {
            0 => return Ok(None),
            1 => Self::Mish,
            2 => Self::Relu,
            3 => Self::None,
            4 => Self::Plain(Unary::Tanh),
            5 => Self::Plain(Unary::Sigmoid),
            6 => Self::Selu,
            7 => Self::Plain(Unary::Silu),
            8 => Self::SquaredRelu,
            other => bail!(Unsupported, "activation {other}"),
        }))
    }

    pub fn of(self, x: Value) -> Formula {
        match self {
            Self::None => x.into(),
            Self::Relu => x.at_least(0.0),
            Self::SquaredRelu => x.at_least(0.0) * x.at_least(0.0),
            Self::Mish => mish(x),
            Self::Selu => elu(x, 1.673_263_24) * 1.050_700_98,
            Self::Plain(op) => x.apply(op),
        }
    }
}

#[derive(Clone, Copy)]
pub enum Policy {
    Dense,
    Convolution,
    Attention,
}

pub struct Header {
    pub has_attention_body: bool,
    /// The squares' position values are computed from the pieces, and do not come from a fixed table.
    pub has_dense_embedding: bool,
    pub policy: Policy,
    pub has_wdl: bool,
    pub has_moves_left: bool,
    pub activation: Activation,
    pub smolgen_activation: Option<Activation>,
    pub ffn_activation: Option<Activation>,
}

impl Header {
    pub fn new(mut codes: Codes, weights: &Weights) -> Result<Self> {
        match codes.body {
            // These predate the codes for heads.
            0..=2 => (codes.policy, codes.value) = (1, 1),
            // The first attention bodies were written as residual networks.
            4 if !weights.encoders.is_empty() => {
                codes.body = 6;
                if weights.smolgen.is_present() {
                    (codes.ffn_activation, codes.smolgen_activation) = (8, 7);
                }
            }
            6 if weights.policy_heads.is_some() && weights.value_heads.is_some() => codes.embedding = 2,
            3 | 4 | 6 | 7 | 134 => {}
            other => bail!(Unsupported, "network structure {other}"),
        }
        let flag = |what: &str, code: i32, [no, yes]: [i32; 2]| match code {
            _ if code == no || code == yes || code == 0 => Ok(code == yes),
            _ => bail!(Unsupported, "{what} {code}"),
        };
        Ok(Self {
            has_attention_body: codes.body >= 6,
            has_dense_embedding: flag("input embedding", codes.embedding, [1, 2])?,
            policy: match codes.policy {
                0 | 1 => Policy::Dense,
                2 => Policy::Convolution,
                3 => Policy::Attention,
                other => bail!(Unsupported, "policy head {other}"),
            },
            has_wdl: flag("value head", codes.value, [1, 2])?,
            has_moves_left: flag("moves-left head", codes.moves_left, [0, 1])?,
            activation: match flag("default activation", codes.activation, [0, 1])? {
                true => Activation::Mish,
                false => Activation::Relu,
            },
            smolgen_activation: Activation::numbered(codes.smolgen_activation)?,
            ffn_activation: Activation::numbered(codes.ffn_activation)?,
        })
    }
}
