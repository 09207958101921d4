//! Writes a model in another format.

use corten_compile::{optimize, widen_halves};
use corten_formats::tosa::{self, REFUSAL};
use corten_ir::{DType, ErrorKind, Graph, Item, Result, Source, Tensor, Type, dims, ensure, error};

use crate::inputs;

pub(crate) fn to_tosa<S: AsRef<str>>(
    source: &dyn Source,
    examples: impl IntoIterator<Item = (S, Tensor)>,
) -> Result<Vec<u8>> {
    let ports = || source.inputs().iter().chain(source.outputs());
    let lacking = [
        (!source.state().is_empty(), "state that is kept between calls"),
        (ports().any(|port| port.is_sequence || port.is_optional), "inputs or outputs that are sequences or optional"),
    ];
    let lacking = Vec::from_iter(lacking.into_iter().filter_map(|(is_used, what)| is_used.then_some(what)));
    ensure!(lacking.is_empty(), Unsupported, "{REFUSAL}\n  {}", lacking.join("\n  "));

    let examples = inputs::arrange(source.inputs(), examples)?;
    let shapes = Vec::from_iter(examples.iter().flat_map(Item::tensors).map(|tensor| tensor.shape().to_vec()));
    let mut graph = Graph::default();
    graph.is_bit_exact = true;
    let mut types =
        Vec::from_iter(source.inputs().iter().zip(&shapes).map(|(port, shape)| Type::new(port.dtype, dims(shape))));
    types.extend(source.is_random().then(|| Type::new(DType::U32, dims(&[2]))));
    let values = Vec::from_iter(types.into_iter().enumerate().map(|(number, ty)| graph.input(number, ty)));
    graph.outputs = source.lower(&mut graph, &values).map_err(|error| match error.kind() {
        ErrorKind::NeedsData => {
            error!(Unsupported, "{REFUSAL}\n  sizes, loops or branches that depend on data ({error})")
        }
        _ => error,
    })?;
    tosa::export(&optimize(&widen_halves(&graph)?)?, source.inputs(), &shapes, source.outputs())
}
