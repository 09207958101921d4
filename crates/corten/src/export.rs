//! Writes a model for fixed sizes in another format.

use corten_ir::{DType, ErrorKind, Graph, Item, Result, Source, Tensor, Type, Value, dims, ensure, error};

use crate::inputs;

#[cfg(feature = "tosa")]
pub(crate) fn to_tosa<S: AsRef<str>>(
    source: &dyn Source,
    examples: impl IntoIterator<Item = (S, Tensor)>,
) -> Result<Vec<u8>> {
    use corten_compile::{optimize, widen_halves};
    use corten_formats::tosa::{self, REFUSAL};

    let shapes = shapes(source, examples, REFUSAL, (!source.state().is_empty(), "state that is kept between calls"))?;
    let (graph, _) = lower(source, &shapes, &[], REFUSAL)?;
    tosa::export(&optimize(widen_halves(&graph)?)?, source.inputs(), &shapes, source.outputs())
}

#[cfg(feature = "micro")]
pub(crate) fn to_rust<S: AsRef<str>>(
    source: &dyn Source,
    examples: impl IntoIterator<Item = (S, Tensor)>,
) -> Result<String> {
    use corten_codegen::REFUSAL;

    let shapes = shapes(source, examples, REFUSAL, (source.is_random(), "random numbers"))?;
    let (first, state) = lower(source, &shapes, &vec![None; source.state().len()], REFUSAL)?;
    let later = (!state.is_empty()).then(|| lower(source, &shapes, &state, REFUSAL)).transpose()?;
    let form =
        |state: &[Option<Type>]| Vec::from_iter(state.iter().map(|ty| ty.clone().map(|ty| (ty.dtype, ty.shape))));
    let is_steady = later.as_ref().is_none_or(|(_, next)| form(next) == form(&state));
    ensure!(is_steady, Unsupported, "{REFUSAL}\n  state whose shape changes from call to call");
    corten_codegen::write(&first, later.as_ref().map(|(graph, _)| graph), source.inputs(), source.outputs())
}

/// The examples' shapes. It refuses ports that are not plain tensors, and one thing more if the model has it.
fn shapes<S: AsRef<str>>(
    source: &dyn Source,
    examples: impl IntoIterator<Item = (S, Tensor)>,
    refusal: &str,
    more: (bool, &str),
) -> Result<Vec<Vec<usize>>> {
    let has_items = source.inputs().iter().chain(source.outputs()).any(|port| port.is_sequence || port.is_optional);
    let lacking = [more, (has_items, "inputs or outputs that are sequences or optional")];
    let lacking = Vec::from_iter(lacking.into_iter().filter_map(|(is_used, what)| is_used.then_some(what)));
    ensure!(lacking.is_empty(), Unsupported, "{refusal}\n  {}", lacking.join("\n  "));
    let examples = inputs::arrange(source.inputs(), examples)?;
    Ok(examples.iter().flat_map(Item::tensors).map(|tensor| tensor.shape().to_vec()).collect())
}

/// One call in the format's own arithmetic, and the types of the state that it leaves, which follows its outputs.
fn lower(
    source: &dyn Source,
    shapes: &[Vec<usize>],
    state: &[Option<Type>],
    refusal: &str,
) -> Result<(Graph, Vec<Option<Type>>)> {
    let mut graph = Graph::default();
    graph.is_bit_exact = true;
    let given = source.inputs().iter().zip(shapes).map(|(port, shape)| Some(Type::new(port.dtype, dims(shape))));
    let seed = source.is_random().then(|| Some(Type::new(DType::U32, dims(&[2]))));
    let (mut items, mut count) = (Vec::new(), 0);
    for ty in given.chain(state.iter().cloned()).chain(seed) {
        let value = ty.map(|ty| graph.input(count, ty));
        count += usize::from(value.is_some());
        items.push(value.map_or(Item::Absent, Item::Tensor));
    }
    let results = source.lower_items(&mut graph, items).map_err(|error| match error.kind() {
        ErrorKind::NeedsData => {
            error!(Unsupported, "{refusal}\n  sizes, loops or branches that depend on data ({error})")
        }
        _ => error,
    })?;
    graph.outputs = results.iter().flat_map(Item::tensors).copied().collect();
    let type_of = |item: &Item<Value>| item.tensors().first().map(|&value| graph[value].ty.clone());
    let state = results[source.outputs().len()..].iter().map(type_of).collect();
    Ok((graph, state))
}
