//! The `.corten` file, read here as `docs/saving.md` describes it. The Python tests cover every format.

use corten::{ErrorKind, Model, Options, Tensor};
use twox_hash::XxHash3_64;

/// Written by the first release, and never to be written again. `y = x @ w`, where `w[i][j] = i - j` is `[4, 3]` and
/// lies in a file of its own.
static LINEAR: &[u8] = corten::include_model!("files/linear-v1.corten");
/// The same for the signature `add` of a TFLite model, which keeps a running sum that starts at 10.
static ADD: &[u8] = corten::include_model!("files/add-v1.corten");
static SHAPES: &[u8] = corten::include_model!("../../../examples/shapes/model.onnx");

fn load(file: &[u8]) -> corten::Result<Model> {
    Model::from_bytes(file.to_vec(), &Options::default())
}

fn run(model: &Model, shape: &[usize]) -> Vec<f64> {
    let values = (0..shape.iter().product()).map(|at: usize| (at % 7) as f32).collect();
    model.run([(&model.inputs()[0].name, Tensor::new(shape, values).unwrap())]).unwrap()[0].to_floats()
}

/// Whether the plan for this shape comes from a saved graph.
fn is_cached(model: &Model, shape: &[usize]) -> bool {
    model.start_recording();
    run(model, shape);
    model.stop_recording().unwrap().phases.0.iter().all(|&(phase, _)| phase != "import")
}

fn number<const N: usize>(file: &[u8], at: usize) -> usize {
    file[at..at + N].iter().rev().fold(0, |number, &byte| number << 8 | usize::from(byte))
}

/// Where the entry of the first section of this kind starts.
fn entry(file: &[u8], kind: usize) -> usize {
    let starts = std::iter::successors(Some(24), |at| Some(at + 24 + number::<4>(file, at + 4)));
    starts.take(number::<4>(file, 12)).find(|&at| number::<4>(file, at) == kind).unwrap()
}

fn seal(mut file: Vec<u8>) -> Vec<u8> {
    file.truncate(number::<8>(&file, 16));
    let checksum = |(number, block)| XxHash3_64::oneshot_with_seed(number, block).to_le_bytes();
    let checksums = Vec::from_iter((0..).zip(file.chunks(1 << 22)).flat_map(checksum));
    [file, checksums].concat()
}

fn saved_shapes() -> (Vec<u8>, Vec<f64>) {
    let model = load(SHAPES).unwrap();
    let scores = run(&model, &[2, 3, 48, 48]);
    (model.to_bytes().unwrap(), scores)
}

#[test]
fn files_of_version_one_open() {
    let linear = Model::from_bytes(LINEAR, &Options::default()).unwrap();
    assert_eq!(run(&linear, &[2, 4]), [14.0, 8.0, 2.0, 17.0, 2.0, -13.0]);
    let add = Model::from_bytes(ADD, &Options::default()).unwrap();
    assert_eq!(add.signatures(), ["add", "peek"]);
    assert_eq!([run(&add, &[3]), run(&add, &[3])], [[10.0, 11.0, 12.0], [10.0, 12.0, 14.0]]);
}

#[test]
fn a_saved_graph_serves_the_calls_that_pass_its_guards() {
    let (file, scores) = saved_shapes();
    assert_eq!(seal(file.clone()), file);
    assert_eq!(run(&load(&file).unwrap(), &[2, 3, 48, 48]), scores);
    assert!(is_cached(&load(&file).unwrap(), &[5, 3, 48, 48]));

    let model = load(&file).unwrap();
    assert!(!is_cached(&model, &[1, 3, 48, 48]));
    let both = model.to_bytes().unwrap();
    assert!([1, 2].iter().all(|&batch| is_cached(&load(&both).unwrap(), &[batch, 3, 48, 48])));

    let elsewhere = Model::from_bytes(file, &Options::default().with_backends(["reference"])).unwrap();
    assert!(!is_cached(&elsewhere, &[2, 3, 48, 48]));
}

#[test]
fn graphs_of_another_build_and_unknown_sections_are_passed_over() {
    let (file, scores) = saved_shapes();
    let graphs = entry(&file, 4);
    for (at, byte) in [(graphs + 24, b'?'), (graphs, 99)] {
        let mut other = file.clone();
        other[at] = byte;
        let model = load(&seal(other)).unwrap();
        assert!(!is_cached(&model, &[2, 3, 48, 48]));
        assert_eq!(run(&model, &[2, 3, 48, 48]), scores);
    }
}

#[test]
fn a_later_version_is_refused() {
    let mut file = LINEAR.to_vec();
    file[8] = 2;
    let error = load(&seal(file)).err().unwrap();
    assert!(error.kind() == ErrorKind::Unsupported && error.to_string().contains("later release"), "{error}");
}

#[test]
fn any_changed_byte_and_any_other_length_is_refused() {
    let model = load(LINEAR).unwrap();
    run(&model, &[2, 4]);
    let file = model.to_bytes().unwrap();
    let is_refused = |file: &[u8]| load(file).is_err_and(|error| error.to_string().contains("damaged"));
    for at in 8..file.len() {
        let mut changed = file.clone();
        changed[at] ^= 1 << (at % 8);
        assert!(is_refused(&changed) && is_refused(&file[..at]), "byte {at}");
    }
    assert!(is_refused(&[&file[..], b"\n"].concat()));
}
