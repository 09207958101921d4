//! Writes a program as TOSA 1.0's FlatBuffer.

use std::collections::HashSet;

use corten_ir::{Result, ensure};
use flatbuffers::{FlatBufferBuilder, UnionWIPOffset, WIPOffset};

use super::program::{Action, Code, Id, Program, Setting, type_code};

/// A FlatBuffer cannot pass 2 GiB. This leaves room for all but the constants.
const MOST_CONSTANT_BYTES: usize = 1900 << 20;

type Offset = WIPOffset<UnionWIPOffset>;

enum Slot {
    Byte(u8),
    Int(i32),
    Link(Offset),
}

#[derive(Default)]
struct Writer(FlatBufferBuilder<'static>);

impl Writer {
    /// The slots are the fields in the order of their numbers.
    fn table(&mut self, slots: impl IntoIterator<Item = Slot>) -> Offset {
        let start = self.0.start_table();
        for (field, slot) in (4..).step_by(2).zip(slots) {
            match slot {
                Slot::Byte(byte) => self.0.push_slot_always(field, byte),
                Slot::Int(int) => self.0.push_slot_always(field, int),
                Slot::Link(offset) => self.0.push_slot_always(field, offset),
            }
        }
        self.0.end_table(start).as_union_value()
    }

    fn text(&mut self, text: &str) -> Offset {
        self.0.create_shared_string(text).as_union_value()
    }

    fn list(&mut self, items: &[Offset]) -> Slot {
        Slot::Link(self.0.create_vector(items).as_union_value())
    }

    fn ints(&mut self, ints: &[i32]) -> Slot {
        Slot::Link(self.0.create_vector(ints).as_union_value())
    }

    /// Readers count on data being aligned to eight bytes. The buffer grows toward its start.
    fn bytes(&mut self, bytes: &[u8]) -> Slot {
        self.0.push(0u64);
        for _ in bytes.len()..bytes.len().next_multiple_of(8) {
            self.0.push(0u8);
        }
        Slot::Link(self.0.create_vector(bytes).as_union_value())
    }

    fn operator(&mut self, code: Code, settings: &[Setting], inputs: &[Offset], output: Offset) -> Offset {
        let slot = |setting: &Setting| match setting {
            Setting::Flag(flag) => Slot::Byte((*flag).into()),
            Setting::Int(int) => Slot::Int(*int),
            Setting::Ints(ints) => self.ints(ints),
            Setting::Bytes(bytes) => self.bytes(bytes),
        };
        let slots = Vec::from_iter(settings.iter().map(slot));
        let (attributes, inputs, outputs) = (self.table(slots), self.list(inputs), self.list(&[output]));
        // The union of attributes is numbered as the operators are.
        self.table([Slot::Int(code as i32), Slot::Byte(code as u8), Slot::Link(attributes), inputs, outputs])
    }
}

/// Only the instructions that are `needed` are written.
pub fn write(program: &Program, needed: &[bool], [inputs, outputs]: [&[(&str, Id)]; 2]) -> Result<Vec<u8>> {
    let kept = || program.instructions.iter().enumerate().filter(|&(position, _)| needed[position]);
    let size = |action: &Action| if let Action::Constant(tensor) = action { tensor.bytes().len() } else { 0 };
    let total: usize = kept().map(|(_, instruction)| size(&instruction.action)).sum();
    ensure!(total <= MOST_CONSTANT_BYTES, Unsupported, "{total} bytes of weights are too many for a TOSA file");

    let (mut file, mut taken, mut names) = (Writer::default(), HashSet::new(), vec![None; needed.len()]);
    let ports = inputs.iter().chain(outputs).map(|&(name, id)| (name.to_owned(), id.0));
    for (mut name, position) in ports.chain(kept().map(|(position, _)| (format!("t{position}"), position))) {
        while !taken.insert(name.clone()) {
            name.push('_');
        }
        names[position].get_or_insert_with(|| file.text(&name));
    }
    let name = |id: Id| names[id.0].expect("all that is needed has a name");

    let (mut operators, mut tensors, mut shapes) = (Vec::new(), Vec::new(), Vec::new());
    for (position, instruction) in kept() {
        let (own, mut data) = (name(Id(position)), None);
        match &instruction.action {
            Action::Shape(sizes) => {
                let data = file.bytes(&Vec::from_iter(sizes.iter().flat_map(|&size| (size as i64).to_le_bytes())));
                shapes.push(file.table([Slot::Link(own), Slot::Int(sizes.len() as i32), data]));
                operators.push(file.operator(Code::ConstShape, &[], &[], own));
                continue;
            }
            Action::Constant(tensor) => {
                data = Some(file.bytes(tensor.bytes()));
                operators.push(file.operator(Code::Const, &[], &[], own));
            }
            Action::Run(code, settings) => {
                let inputs = Vec::from_iter(instruction.inputs.iter().copied().map(name));
                operators.push(file.operator(*code, settings, &inputs, own));
            }
            Action::Input | Action::Lack(..) => {}
        }
        let shape = file.ints(&Vec::from_iter(instruction.shape.iter().map(|&size| size as i32)));
        let slots = [Slot::Link(own), shape, Slot::Int(type_code(instruction.dtype)?)];
        tensors.push(file.table(slots.into_iter().chain(data)));
    }

    let [inputs, outputs] = [inputs, outputs].map(|ports| Vec::from_iter(ports.iter().map(|&(_, id)| name(id))));
    let (main, lists) = (file.text("main"), [operators, tensors, inputs, outputs, shapes].map(|all| file.list(&all)));
    let block = file.table([Slot::Link(main)].into_iter().chain(lists));
    let blocks = file.list(&[block]);
    let region = file.table([Slot::Link(main), blocks]);
    let version = file.table([Slot::Int(1), Slot::Int(0), Slot::Int(0), Slot::Byte(0)]);
    let regions = file.list(&[region]);
    let root = file.table([Slot::Link(version), regions]);
    file.0.finish(root, Some("TOSA"));
    Ok(file.0.finished_data().to_vec())
}
