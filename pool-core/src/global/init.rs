//! One-time initialisation at the first allocation. Whether the pool is enabled never changes
//! afterwards, because a block must be freed by the allocator that returned it.

use core::cell::Cell;
use core::sync::atomic::{AtomicU8, Ordering::Relaxed};

use super::{MIN_TENSOR_BYTES, config};
use crate::{pool, settings, sys};

const UNINITIALIZED: u8 = 0;
const ENABLED: u8 = 1;
const DISABLED: u8 = 2;

/// Relaxed suffices: the value guards no other data and changes once.
static STATE: AtomicU8 = AtomicU8::new(UNINITIALIZED);

/// Returns false under `TENSOR_POOL=off`. The first call initialises the pool.
#[inline]
pub(super) fn is_enabled() -> bool {
    match STATE.load(Relaxed) {
        ENABLED => true,
        DISABLED => false,
        _ => initialize(),
    }
}

#[cold]
fn initialize() -> bool {
    std::thread_local!(static IS_PROBING: Cell<bool> = const { Cell::new(false) });
    // An allocation re-enters this function only if a `GlobalPool` is the global allocator.
    let is_installed = IS_PROBING.replace(true);
    if !is_installed {
        drop(core::hint::black_box(alloc::boxed::Box::new(0_u8)));
    }
    if STATE.load(Relaxed) == UNINITIALIZED {
        initialize_state(is_installed);
    }
    STATE.load(Relaxed) == ENABLED
}

fn initialize_state(is_installed: bool) {
    // Before `STATE` is set, so that no thread takes a lock that `fork` would not wait for.
    #[cfg(unix)]
    super::fork::register_handlers();
    let state = if sys::with_settings_variable(settings::is_enabled) { ENABLED } else { DISABLED };
    if is_installed && state == ENABLED {
        pool::shared::delegate_from_size(MIN_TENSOR_BYTES);
    }
    // Loading the settings allocates, so `STATE` must be set first.
    if STATE.compare_exchange(UNINITIALIZED, state, Relaxed, Relaxed).is_ok() {
        config::load_environment(state == ENABLED);
    }
}
