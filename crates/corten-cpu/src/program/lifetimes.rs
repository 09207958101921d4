//! How long each temporary tensor needs its memory.

use super::{Step, Storage, Store};

/// Makes steps work in place where they can. Returns the arena's stores with their first and last steps, in the order
/// of the first.
pub(super) fn plan(stores: &[Store], steps: &mut [Step]) -> Vec<(usize, usize, usize)> {
    reuse_in_place(stores, steps);
    let spans = spans(stores.len(), steps).into_iter().enumerate();
    let in_arena = spans.filter(|(store, _)| matches!(stores[*store].storage, Storage::Arena));
    let mut lifetimes =
        Vec::from_iter(in_arena.filter_map(|(store, span)| span.map(|(first, last)| (store, first, last))));
    lifetimes.sort_by_key(|&(_, first, _)| first);
    lifetimes
}

/// The first and last step that touch each store.
fn spans(stores: usize, steps: &[Step]) -> Vec<Option<(usize, usize)>> {
    let mut spans = vec![None; stores];
    for (index, step) in steps.iter().enumerate() {
        step.operands.iter().for_each(|operand| spans[operand.store].get_or_insert((index, index)).1 = index);
    }
    spans
}

/// Lets a step write over an operand that nothing reads afterwards, which keeps the working set small.
fn reuse_in_place(stores: &[Store], steps: &mut [Step]) {
    let mut spans = spans(stores.len(), steps);
    let mut heirs: Vec<usize> = (0..stores.len()).collect();
    for (index, step) in steps.iter_mut().enumerate() {
        step.operands.iter_mut().for_each(|operand| operand.store = heirs[operand.store]);
        let result = step.operands[0].clone();
        let alike = |a: &Store, b: &Store| {
            matches!((&a.storage, &b.storage), (Storage::Arena, Storage::Arena))
                && (a.dtype, &a.count) == (b.dtype, &b.count)
        };
        let spent = |store: usize| {
            let mut reads = step.operands.iter().enumerate().filter(|(_, operand)| operand.store == store);
            spans[store].is_some_and(|(_, last)| last == index)
                && alike(&stores[store], &stores[result.store])
                && reads.all(|(number, operand)| step.kernel.may_overwrite(number) && operand.layout == result.layout)
        };
        let donor = step.operands[1..].iter().map(|operand| operand.store).find(|&store| spent(store));
        if let (Some(donor), Some((first, last))) = (donor, spans[result.store])
            && first == index
        {
            (heirs[result.store], step.operands[0].store) = (donor, donor);
            spans[donor] = Some((index, last));
        }
    }
}
