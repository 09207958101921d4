//! What `corten.chess.Evaluator` calls.

use corten::chess::{Evaluation, Evaluator, Position};
use pyo3::prelude::*;

use crate::arrays::Owned;
use crate::errors::detached;
use crate::model::NativeModel;

type Fields = (f32, Option<(f32, f32, f32)>, Option<f32>, Vec<(String, f32)>);

fn parse(texts: &[String]) -> corten::Result<Vec<Position>> {
    let place = |number: usize| move |error: corten::Error| error.within(format_args!("position {number}"));
    texts.iter().enumerate().map(|(number, text)| text.parse().map_err(place(number))).collect()
}

#[pyfunction]
pub(crate) fn evaluate_positions(py: Python, network: &NativeModel, positions: Vec<String>) -> PyResult<Vec<Fields>> {
    let evaluations = detached(py, || Evaluator::new(&network.model)?.evaluate(&parse(&positions)?))?;
    let fields = |Evaluation { q, wdl, moves_left, policy }| (q, wdl.map(Into::into), moves_left, policy);
    Ok(evaluations.into_iter().map(fields).collect())
}

#[pyfunction]
pub(crate) fn encode_positions<'py>(
    py: Python<'py>,
    network: &NativeModel,
    positions: Vec<String>,
) -> PyResult<Bound<'py, PyAny>> {
    detached(py, || Owned::new(Evaluator::new(&network.model)?.planes(&parse(&positions)?)?))?.into_array(py)
}
