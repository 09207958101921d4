//! How long a run takes, and how much memory.

use cortex_m::peripheral::SYST;
use cortex_m::peripheral::syst::SystClkSource;

const MOST_TICKS: u32 = (1 << 24) - 1;

/// Times `work` by the core's clock, which counts to 2^24.
pub fn ticks<T>(work: impl FnOnce() -> T) -> (T, u32) {
    // SAFETY: nothing else in this program uses the timer.
    let mut timer = unsafe { cortex_m::Peripherals::steal() }.SYST;
    timer.set_clock_source(SystClkSource::Core);
    timer.set_reload(MOST_TICKS);
    timer.clear_current();
    timer.enable_counter();
    (work(), MOST_TICKS - SYST::get_current())
}

/// The deepest that the stack has been. It is filled with a pattern at reset.
pub fn stack_bytes() -> usize {
    unsafe extern "C" {
        static _stack_start: u32;
        static _stack_end: u32;
    }
    let (top, mut word) = (&raw const _stack_start, &raw const _stack_end);
    // SAFETY: the words from the stack's end to its start are RAM, and the walk stops at the first that was used.
    while unsafe { word.read_volatile() } == cortex_m_rt::STACK_PAINT_VALUE {
        word = word.wrapping_add(1);
    }
    top.addr() - word.addr()
}
