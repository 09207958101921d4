//! The fields of a network's file that Corten reads. An absent layer is an empty one.

use prost::Message;

use super::layer::Layer;

#[derive(Message)]
pub struct Net {
    #[prost(fixed32, tag = "1")]
    pub magic: u32,
    #[prost(string, tag = "2")]
    pub license: String,
    #[prost(message, optional, tag = "3")]
    pub version: Option<Version>,
    #[prost(message, required, tag = "4")]
    pub format: Format,
    #[prost(message, optional, tag = "10")]
    pub weights: Option<Weights>,
    #[prost(message, optional, tag = "11")]
    pub onnx: Option<Onnx>,
}

/// The oldest Lc0 that reads the file.
#[derive(Message)]
pub struct Version {
    #[prost(uint32, tag = "1")]
    pub major: u32,
    #[prost(uint32, tag = "2")]
    pub minor: u32,
    #[prost(uint32, tag = "3")]
    pub patch: u32,
}

#[derive(Message)]
pub struct Format {
    #[prost(message, optional, tag = "2")]
    pub codes: Option<Codes>,
}

/// What [`Header`](super::header::Header) is made from.
#[derive(Message)]
pub struct Codes {
    #[prost(int32, tag = "1")]
    pub input: i32,
    #[prost(int32, tag = "3")]
    pub body: i32,
    #[prost(int32, tag = "4")]
    pub policy: i32,
    #[prost(int32, tag = "5")]
    pub value: i32,
    #[prost(int32, tag = "6")]
    pub moves_left: i32,
    #[prost(int32, tag = "7")]
    pub activation: i32,
    #[prost(int32, tag = "8")]
    pub smolgen_activation: i32,
    #[prost(int32, tag = "9")]
    pub ffn_activation: i32,
    #[prost(int32, tag = "10")]
    pub embedding: i32,
}

/// A network given as an ONNX model, and the names of its tensors.
#[derive(Message)]
pub struct Onnx {
    #[prost(bytes = "vec", tag = "1")]
    pub model: Vec<u8>,
    #[prost(string, tag = "3")]
    pub planes: String,
    #[prost(string, tag = "4")]
    pub value: String,
    #[prost(string, tag = "5")]
    pub wdl: String,
    #[prost(string, tag = "6")]
    pub policy: String,
    #[prost(string, tag = "7")]
    pub moves_left: String,
}

#[derive(Message)]
pub struct Weights {
    #[prost(message, required, tag = "1")]
    pub stem: Convolution,
    #[prost(message, repeated, tag = "2")]
    pub blocks: Vec<Residual>,
    #[prost(message, required, tag = "37")]
    pub position_weights: Layer,
    #[prost(message, required, tag = "38")]
    pub position_bias: Layer,
    #[prost(message, required, tag = "25")]
    pub embedding_weights: Layer,
    #[prost(message, required, tag = "26")]
    pub embedding_bias: Layer,
    #[prost(message, required, tag = "39")]
    pub embedding_gamma: Layer,
    #[prost(message, required, tag = "40")]
    pub embedding_beta: Layer,
    #[prost(message, required, tag = "33")]
    pub multiplying_gate: Layer,
    #[prost(message, required, tag = "34")]
    pub adding_gate: Layer,
    #[prost(message, required, tag = "41")]
    pub embedding_ffn: FeedForward,
    #[prost(message, required, tag = "42")]
    pub embedding_ffn_gamma: Layer,
    #[prost(message, required, tag = "43")]
    pub embedding_ffn_beta: Layer,
    #[prost(message, repeated, tag = "27")]
    pub encoders: Vec<Encoder>,
    #[prost(uint32, tag = "28")]
    pub heads: u32,
    #[prost(message, required, tag = "35")]
    pub smolgen: Layer,
    #[prost(message, required, tag = "11")]
    pub policy_hidden: Convolution,
    #[prost(message, required, tag = "3")]
    pub policy_convolution: Convolution,
    #[prost(message, required, tag = "4")]
    pub policy_weights: Layer,
    #[prost(message, required, tag = "5")]
    pub policy_bias: Layer,
    #[prost(message, required, tag = "17")]
    pub policy_query_weights: Layer,
    #[prost(message, required, tag = "18")]
    pub policy_query_bias: Layer,
    #[prost(message, required, tag = "19")]
    pub policy_key_weights: Layer,
    #[prost(message, required, tag = "20")]
    pub policy_key_bias: Layer,
    #[prost(message, required, tag = "22")]
    pub policy_promotion: Layer,
    #[prost(message, repeated, tag = "21")]
    pub policy_encoders: Vec<Encoder>,
    #[prost(uint32, tag = "24")]
    pub policy_encoder_heads: u32,
    #[prost(message, optional, tag = "45")]
    pub policy_heads: Option<PolicyHeads>,
    #[prost(message, required, tag = "6")]
    pub value_convolution: Convolution,
    #[prost(message, required, tag = "29")]
    pub value_embedding_weights: Layer,
    #[prost(message, required, tag = "30")]
    pub value_embedding_bias: Layer,
    #[prost(message, required, tag = "7")]
    pub value_hidden_weights: Layer,
    #[prost(message, required, tag = "8")]
    pub value_hidden_bias: Layer,
    #[prost(message, required, tag = "9")]
    pub value_weights: Layer,
    #[prost(message, required, tag = "10")]
    pub value_bias: Layer,
    #[prost(message, optional, tag = "44")]
    pub value_heads: Option<ValueHeads>,
    #[prost(message, required, tag = "12")]
    pub moves_convolution: Convolution,
    #[prost(message, required, tag = "31")]
    pub moves_embedding_weights: Layer,
    #[prost(message, required, tag = "32")]
    pub moves_embedding_bias: Layer,
    #[prost(message, required, tag = "13")]
    pub moves_hidden_weights: Layer,
    #[prost(message, required, tag = "14")]
    pub moves_hidden_bias: Layer,
    #[prost(message, required, tag = "15")]
    pub moves_weights: Layer,
    #[prost(message, required, tag = "16")]
    pub moves_bias: Layer,
}

/// A convolution and its batch norm.
#[derive(Message)]
pub struct Convolution {
    #[prost(message, required, tag = "1")]
    pub weights: Layer,
    #[prost(message, required, tag = "2")]
    pub bias: Layer,
    #[prost(message, required, tag = "3")]
    pub means: Layer,
    #[prost(message, required, tag = "4")]
    pub variances: Layer,
    #[prost(message, required, tag = "5")]
    pub gamma: Layer,
    #[prost(message, required, tag = "6")]
    pub beta: Layer,
}

#[derive(Message)]
pub struct Residual {
    #[prost(message, required, tag = "1")]
    pub first: Convolution,
    #[prost(message, required, tag = "2")]
    pub second: Convolution,
    #[prost(message, optional, tag = "3")]
    pub excitation: Option<FeedForward>,
}

/// Two dense layers.
#[derive(Message)]
pub struct FeedForward {
    #[prost(message, required, tag = "1")]
    pub hidden_weights: Layer,
    #[prost(message, required, tag = "2")]
    pub hidden_bias: Layer,
    #[prost(message, required, tag = "3")]
    pub weights: Layer,
    #[prost(message, required, tag = "4")]
    pub bias: Layer,
}

#[derive(Message)]
pub struct Encoder {
    #[prost(message, required, tag = "1")]
    pub attention: Attention,
    #[prost(message, required, tag = "2")]
    pub attention_gamma: Layer,
    #[prost(message, required, tag = "3")]
    pub attention_beta: Layer,
    #[prost(message, required, tag = "4")]
    pub ffn: FeedForward,
    #[prost(message, required, tag = "5")]
    pub ffn_gamma: Layer,
    #[prost(message, required, tag = "6")]
    pub ffn_beta: Layer,
}

#[derive(Message)]
pub struct Attention {
    #[prost(message, required, tag = "1")]
    pub query_weights: Layer,
    #[prost(message, required, tag = "2")]
    pub query_bias: Layer,
    #[prost(message, required, tag = "3")]
    pub key_weights: Layer,
    #[prost(message, required, tag = "4")]
    pub key_bias: Layer,
    #[prost(message, required, tag = "5")]
    pub value_weights: Layer,
    #[prost(message, required, tag = "6")]
    pub value_bias: Layer,
    #[prost(message, required, tag = "7")]
    pub weights: Layer,
    #[prost(message, required, tag = "8")]
    pub bias: Layer,
    #[prost(message, optional, tag = "9")]
    pub smolgen: Option<Smolgen>,
    #[prost(message, required, tag = "10")]
    pub relative_queries: Layer,
    #[prost(message, required, tag = "11")]
    pub relative_keys: Layer,
    #[prost(message, required, tag = "12")]
    pub relative_values: Layer,
}

#[derive(Message)]
pub struct Smolgen {
    #[prost(message, required, tag = "1")]
    pub compression: Layer,
    #[prost(message, required, tag = "2")]
    pub first_weights: Layer,
    #[prost(message, required, tag = "3")]
    pub first_bias: Layer,
    #[prost(message, required, tag = "4")]
    pub first_gamma: Layer,
    #[prost(message, required, tag = "5")]
    pub first_beta: Layer,
    #[prost(message, required, tag = "6")]
    pub second_weights: Layer,
    #[prost(message, required, tag = "7")]
    pub second_bias: Layer,
    #[prost(message, required, tag = "8")]
    pub second_gamma: Layer,
    #[prost(message, required, tag = "9")]
    pub second_beta: Layer,
}

#[derive(Message)]
pub struct PolicyHeads {
    #[prost(message, required, tag = "1")]
    pub weights: Layer,
    #[prost(message, required, tag = "2")]
    pub bias: Layer,
    #[prost(message, required, tag = "3")]
    pub vanilla: PolicyHead,
}

#[derive(Message)]
pub struct PolicyHead {
    #[prost(message, required, tag = "1")]
    pub weights: Layer,
    #[prost(message, required, tag = "2")]
    pub bias: Layer,
    #[prost(message, required, tag = "3")]
    pub query_weights: Layer,
    #[prost(message, required, tag = "4")]
    pub query_bias: Layer,
    #[prost(message, required, tag = "5")]
    pub key_weights: Layer,
    #[prost(message, required, tag = "6")]
    pub key_bias: Layer,
    #[prost(message, required, tag = "7")]
    pub promotion: Layer,
    #[prost(message, repeated, tag = "8")]
    pub encoders: Vec<Encoder>,
    #[prost(uint32, tag = "9")]
    pub encoder_heads: u32,
    #[prost(message, required, tag = "10")]
    pub hidden: Convolution,
    #[prost(message, required, tag = "11")]
    pub convolution: Convolution,
}

#[derive(Message)]
pub struct ValueHeads {
    #[prost(message, required, tag = "1")]
    pub winner: ScalarHead,
}

/// A head that gives a few numbers for the whole board.
#[derive(Message)]
pub struct ScalarHead {
    #[prost(message, required, tag = "1")]
    pub embedding_weights: Layer,
    #[prost(message, required, tag = "2")]
    pub embedding_bias: Layer,
    #[prost(message, required, tag = "3")]
    pub hidden_weights: Layer,
    #[prost(message, required, tag = "4")]
    pub hidden_bias: Layer,
    #[prost(message, required, tag = "5")]
    pub weights: Layer,
    #[prost(message, required, tag = "6")]
    pub bias: Layer,
    #[prost(message, required, tag = "11")]
    pub convolution: Convolution,
}
