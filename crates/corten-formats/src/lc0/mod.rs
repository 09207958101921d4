//! Leela Chess Zero's networks. A file holds weights and a few codes, from which the graph follows.

mod body;
mod builder;
mod embedded;
mod gzip;
mod header;
mod heads;
mod layer;
mod moves;
mod proto;

use std::io::Read;

use corten_ir::{DType, Extent, Graph, Port, Result, Source, Type, Value, bail, dims, error, limits};
use flate2::read::MultiGzDecoder;
use prost::Message;

use crate::protobuf;
use builder::Builder;
use embedded::Embedded;
use header::{Header, Policy};
use heads::Heads;
pub use moves::{MOVES, Move, Promotion};

pub const FORMAT: &str = "Lc0";
/// The key of the metadata that says how positions become planes.
pub const INPUT_FORMAT: &str = "input_format";
pub const PLANES: usize = 112;

/// The first field, which holds the magic number.
const SIGNATURE: [u8; 5] = [0x0d, 0xc0, 0x01, 0, 0];

#[derive(Clone, Copy)]
pub enum Output {
    Policy,
    /// The expected score, from -1 to 1.
    Value,
    Wdl,
    MovesLeft,
}

impl Output {
    pub fn name(self) -> &'static str {
        match self {
            Self::Policy => "policy",
            Self::Value => "value",
            Self::Wdl => "wdl",
            Self::MovesLeft => "moves_left",
        }
    }

    /// How many numbers it holds for each position.
    pub fn width(self) -> usize {
        match self {
            Self::Policy => MOVES,
            Self::Value | Self::MovesLeft => 1,
            Self::Wdl => 3,
        }
    }
}

enum Network {
    Weights(Box<(Header, proto::Weights, Heads)>),
    Onnx(Box<Embedded>),
}

pub(crate) struct Lc0 {
    network: Network,
    inputs: [Port; 1],
    outputs: Vec<Port>,
    metadata: Vec<(String, String)>,
}

/// `None` if the file is no network, packed or not.
pub(crate) fn parse(file: &[u8]) -> Result<Option<Lc0>> {
    if file.starts_with(&SIGNATURE) {
        return Lc0::new(file).map(Some);
    }
    let mut start = [0; SIGNATURE.len()];
    if MultiGzDecoder::new(file).read_exact(&mut start).is_err() || start != SIGNATURE {
        return Ok(None);
    }
    Lc0::new(&gzip::unpack(file)?).map(Some)
}

impl Lc0 {
    fn new(bytes: &[u8]) -> Result<Self> {
        // The weights hold lists of layers, and so does the policy head that is used.
        protobuf::limit_fields(bytes, &[10, 45, 3], limits::LC0_FIELDS)?;
        let file = proto::Net::decode(bytes)
            .map_err(|cause| error!(Model, "the Lc0 file is cut short or damaged: {cause}"))?;
        let codes = file.format.codes.unwrap_or_default();
        let mut metadata = vec![(INPUT_FORMAT.to_owned(), codes.input.max(1).to_string())];
        metadata.extend(file.version.map(|v| ("min_version".into(), format!("{}.{}.{}", v.major, v.minor, v.patch))));
        metadata.extend((!file.license.is_empty()).then(|| ("license".into(), file.license)));

        let (network, outputs): (_, Vec<Output>) = match (file.onnx, file.weights) {
            (Some(onnx), _) => {
                let embedded = Embedded::new(onnx).map_err(|error| error.within("the embedded ONNX model"))?;
                let outputs = embedded.outputs.iter().map(|&(output, _)| output).collect();
                (Network::Onnx(Box::new(embedded)), outputs)
            }
            (None, Some(mut weights)) => {
                let header = Header::new(codes, &weights)?;
                let value = if header.has_wdl { Output::Wdl } else { Output::Value };
                let moves_left = header.has_moves_left.then_some(Output::MovesLeft);
                let heads = Heads::take_from(&mut weights);
                let outputs = [Output::Policy, value].into_iter().chain(moves_left).collect();
                (Network::Weights(Box::new((header, weights, heads))), outputs)
            }
            (None, None) => bail!(Model, "the Lc0 file holds no weights: was its download complete?"),
        };
        let port = |name: &str, sizes: &[usize]| {
            let sizes = sizes.iter().map(|&size| Extent::Fixed(size));
            Port::new(name, DType::F32, Some([Extent::Named("batch".into())].into_iter().chain(sizes).collect()))
        };
        let outputs = outputs.iter().map(|output| port(output.name(), &[output.width()])).collect();
        let model = Self { network, inputs: [port("planes", &[PLANES, 8, 8])], outputs, metadata };

        // Only building the layers shows whether their weights fit each other.
        if let Network::Weights(_) = model.network {
            let mut graph = Graph::default();
            let planes = graph.input(0, Type::new(DType::F32, dims(&[1, PLANES, 8, 8])));
            model.lower(&mut graph, &[planes])?;
        }
        Ok(model)
    }
}

impl Source for Lc0 {
    fn format(&self) -> &'static str {
        FORMAT
    }

    fn inputs(&self) -> &[Port] {
        &self.inputs
    }

    fn outputs(&self) -> &[Port] {
        &self.outputs
    }

    fn metadata(&self) -> Vec<(String, String)> {
        self.metadata.clone()
    }

    fn operators(&self) -> Vec<(String, usize)> {
        let (header, weights, _) = match &self.network {
            Network::Weights(parts) => &**parts,
            Network::Onnx(embedded) => return embedded.model.operators(),
        };
        let policy = match header.policy {
            Policy::Dense => "dense policy",
            Policy::Convolution => "convolutional policy",
            Policy::Attention => "attention policy",
        };
        let counts = [
            ("residual block", weights.blocks.len()),
            ("squeeze and excitation", weights.blocks.iter().filter(|block| block.excitation.is_some()).count()),
            ("encoder", weights.encoders.len()),
            ("smolgen", weights.encoders.iter().filter(|layer| layer.attention.smolgen.is_some()).count()),
            (policy, 1),
        ];
        counts.into_iter().filter(|&(_, count)| count > 0).map(|(name, count)| (name.to_owned(), count)).collect()
    }

    fn lower(&self, graph: &mut Graph, inputs: &[Value]) -> Result<Vec<Value>> {
        match &self.network {
            Network::Weights(parts) => {
                let (header, weights, heads) = &**parts;
                let mut builder = Builder { graph, header, weights };
                builder.body(inputs[0]).and_then(|board| builder.heads(board, heads))
            }
            Network::Onnx(embedded) => embedded.lower(graph, inputs[0]),
        }
    }
}
