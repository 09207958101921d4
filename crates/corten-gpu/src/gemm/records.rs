//! What searches have found: one entry in the cache for each device and shape.

use corten_compile::{Gemm, Matrix};
use corten_ir::{DType, Result, ensure, error};
use serde::{Deserialize, Serialize};

use super::choice::Choice;
use super::problem::Problem;
use crate::disk::Shelf;
use crate::target::Target;

/// A result serves shapes whose sizes differ from its own by no more than this many doublings in all.
const REACH: f64 = 1.5;

/// For a row-major result. A column-major one is its transpose, with the factors swapped.
#[derive(Clone, PartialEq, Hash, Serialize, Deserialize)]
struct Shape {
    dtype: String,
    batch: usize,
    m: usize,
    n: usize,
    k: usize,
    transposed: [bool; 2],
}

#[derive(Clone, Serialize, Deserialize)]
struct Record {
    device: String,
    #[serde(flatten)]
    shape: Shape,
    #[serde(flatten)]
    choice: Choice,
    microseconds: f64,
}

impl Shape {
    fn of(problem: &Problem) -> Self {
        let ([batch, m, n, k], [a, b, _]) = (problem.sizes(), problem.gemm.matrices);
        Self {
            dtype: problem.class.dtype.name().to_owned(),
            batch,
            m,
            n,
            k,
            transposed: [a.are_columns, b.are_columns],
        }
    }

    fn problem(&self, target: &Target) -> Result<Problem> {
        let dtype = DType::from_name(&self.dtype).ok_or_else(|| error!(Input, "{:?} is not a type", self.dtype))?;

        let [a, b] = self.transposed.map(|transposed| Matrix { transposed, ..Matrix::default() });
        Problem::dense(&Gemm { batch: self.batch, a, b, ..Gemm::new(self.m, self.n, self.k) }, dtype, false, target)
    }

    fn sizes(&self) -> [usize; 4] {
        [self.batch, self.m, self.n, self.k]
    }

    fn distance(&self, other: &Self) -> f64 {
        let octaves = self.sizes().into_iter().zip(other.sizes()).map(|(a, b)| crate::templates::octaves(a, b));
        if (&self.dtype, self.transposed) == (&other.dtype, other.transposed) { octaves.sum() } else { f64::INFINITY }
    }
}

pub struct Records {
    pub shelf: Shelf,
    device: String,
    all: Vec<Record>,
}

impl Records {
    pub fn load(device: &str) -> Self {
        let shelf = Shelf::new("gemm", device);
        let all = shelf.all().filter_map(|entry| serde_json::from_slice::<Record>(&entry).ok());
        let mut records =
            Self { all: all.filter(|record| record.device == device).collect(), shelf, device: device.to_owned() };
        records.sort();
        records
    }

    /// Ties must not depend on the order of a folder, or results would not repeat.
    fn sort(&mut self) {
        self.all.sort_by_key(|Record { shape, .. }| (shape.dtype.clone(), shape.sizes(), shape.transposed));
    }

    pub fn nearest(&self, problem: &Problem, target: &Target) -> Option<Choice> {
        let shape = Shape::of(problem);
        let near = self.all.iter().filter(|record| record.shape.distance(&shape) <= REACH);
        let mut near = crate::templates::ranked(near, |record| record.shape.distance(&shape)).into_iter();
        near.find(|record| problem.admits(&record.choice, target)).map(|record| record.choice)
    }

    pub fn keep(&mut self, problem: &Problem, choice: Choice, seconds: f64) -> Result<()> {
        self.save(Record {
            device: self.device.clone(),
            shape: Shape::of(problem),
            choice,
            microseconds: seconds * 1e6,
        })
    }

    fn save(&mut self, record: Record) -> Result<()> {
        self.shelf.put(&record.shape, &serde_json::to_vec(&record).expect("a record's keys are strings"))?;
        self.all.retain(|known| known.shape != record.shape);
        self.all.push(record);
        self.sort();
        Ok(())
    }

    pub fn to_json(&self) -> String {
        let lines = self.all.iter().map(|record| serde_json::to_string(record).expect("a record's keys are strings"));
        format!("[\n{}\n]\n", lines.collect::<Vec<_>>().join(",\n"))
    }

    pub fn import(&mut self, json: &str, target: &Target) -> Result<usize> {
        let records = exported(json, target)?;
        let count = records.len();
        records.into_iter().try_for_each(|record| self.save(Record { device: self.device.clone(), ..record }))?;
        Ok(count)
    }
}

fn exported(json: &str, target: &Target) -> Result<Vec<Record>> {
    let records: Vec<Record> = serde_json::from_str(json.trim_start_matches('\u{feff}'))
        .map_err(|cause| error!(Input, "these are not exported results: {cause}"))?;
    for (number, Record { shape, choice, .. }) in (1..).zip(&records) {
        let problem = shape.problem(target).map_err(|error| error.within(format_args!("result {number}")))?;
        ensure!(problem.admits(choice, target), Input, "result {number} is a kernel that this device cannot run");
    }
    Ok(records)
}

/// Checks exported results as an import on an H100 would. The fuzzer has no device.
#[doc(hidden)]
pub fn check_results(json: &str) -> Result<()> {
    exported(json, &Target::nvidia(90, 132, 227 << 10)).map(drop)
}
