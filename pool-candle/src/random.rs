//! The per-thread generator of dropout seeds, which a checkpoint rewinds.

#![forbid(unsafe_code)]

use std::cell::Cell;

thread_local! {
    static STATE: Cell<u64> = Cell::new(fastrand::u64(..));
}

/// Makes the masks of this thread's later [`dropout`](crate::ops::dropout) calls a function of
/// `seed`. Call it with the step number at each step, and a resumed run draws the same masks.
pub fn set_dropout_seed(seed: u64) {
    STATE.set(seed);
}

/// A value that [`set_dropout_seed`] rewinds the generator to.
pub(crate) fn get_state() -> u64 {
    STATE.get()
}

pub(crate) fn generate_seed() -> u64 {
    let mut generator = fastrand::Rng::with_seed(STATE.get());
    let seed = generator.u64(..);
    STATE.set(generator.get_seed());
    seed
}
