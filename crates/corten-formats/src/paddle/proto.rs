//! The fields of a `.pdmodel` that Corten reads.

use prost::Message;

#[derive(Message)]
pub struct Program {
    #[prost(message, repeated, tag = "1")]
    pub blocks: Vec<Block>,
    #[prost(message, required, tag = "4")]
    pub version: Version,
}

#[derive(Message)]
pub struct Version {
    #[prost(int64, tag = "1")]
    pub number: i64,
}

#[derive(Message)]
pub struct Block {
    #[prost(message, repeated, tag = "3")]
    pub variables: Vec<Variable>,
    #[prost(message, repeated, tag = "4")]
    pub operators: Vec<Operator>,
}

#[derive(Message)]
pub struct Variable {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(message, required, tag = "2")]
    pub content: Content,
    #[prost(bool, tag = "3")]
    pub is_persistent: bool,
}

#[derive(Message)]
pub struct Content {
    #[prost(message, optional, tag = "3")]
    pub dense: Option<Dense>,
}

#[derive(Message)]
pub struct Dense {
    #[prost(message, required, tag = "1")]
    pub tensor: Tensor,
}

#[derive(Message)]
pub struct Tensor {
    #[prost(int64, tag = "1")]
    pub dtype: i64,
    #[prost(int64, repeated, tag = "2")]
    pub sizes: Vec<i64>,
}

#[derive(Message)]
pub struct Operator {
    #[prost(message, repeated, tag = "1")]
    pub inputs: Vec<Link>,
    #[prost(message, repeated, tag = "2")]
    pub outputs: Vec<Link>,
    #[prost(string, tag = "3")]
    pub name: String,
    #[prost(message, repeated, tag = "4")]
    pub attributes: Vec<Attribute>,
}

/// The variables in one of an operator's roles.
#[derive(Message)]
pub struct Link {
    #[prost(string, tag = "1")]
    pub role: String,
    #[prost(string, repeated, tag = "2")]
    pub variables: Vec<String>,
}

/// Only one of the values is set.
#[derive(Message)]
pub struct Attribute {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(int32, optional, tag = "3")]
    pub int: Option<i32>,
    #[prost(float, optional, tag = "4")]
    pub float: Option<f32>,
    #[prost(string, optional, tag = "5")]
    pub text: Option<String>,
    #[prost(int32, repeated, tag = "6")]
    pub ints: Vec<i32>,
    #[prost(float, repeated, tag = "7")]
    pub floats: Vec<f32>,
    #[prost(bool, optional, tag = "10")]
    pub flag: Option<bool>,
    #[prost(bool, repeated, tag = "11")]
    pub flags: Vec<bool>,
    #[prost(int32, optional, tag = "12")]
    pub block: Option<i32>,
    #[prost(int64, optional, tag = "13")]
    pub long: Option<i64>,
    #[prost(int64, repeated, tag = "15")]
    pub longs: Vec<i64>,
    #[prost(double, repeated, tag = "16")]
    pub doubles: Vec<f64>,
    #[prost(string, optional, tag = "17")]
    pub variable: Option<String>,
    #[prost(string, repeated, tag = "18")]
    pub variables: Vec<String>,
    #[prost(double, optional, tag = "19")]
    pub double: Option<f64>,
    #[prost(message, optional, tag = "20")]
    pub scalar: Option<Scalar>,
    #[prost(message, repeated, tag = "21")]
    pub scalars: Vec<Scalar>,
}

#[derive(Message)]
pub struct Scalar {
    #[prost(bool, tag = "2")]
    pub flag: bool,
    #[prost(int64, tag = "3")]
    pub int: i64,
    #[prost(double, optional, tag = "4")]
    pub real: Option<f64>,
}
