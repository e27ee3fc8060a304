//! The locks to hold across `fork`.

use super::{devices, recorder, spans, symbols};
use crate::sync::{Guard, TrackedGuard};

/// Code that holds these locks may allocate.
pub(crate) struct RegistryForkGuard {
    _symbols: std::sync::MutexGuard<'static, symbols::SymbolCache>,
    _devices: Guard<'static, devices::Devices>,
    _spans: TrackedGuard<'static, spans::SpanTree>,
}

pub(crate) struct RecorderForkGuard {
    _recorder: Guard<'static, recorder::AllocationRecorder>,
}

pub(crate) fn lock_registries() -> RegistryForkGuard {
    RegistryForkGuard {
        _symbols: symbols::lock_symbol_cache(),
        _devices: devices::DEVICES.lock(),
        _spans: spans::SPAN_TREE.lock(),
    }
}

pub(crate) fn lock_recorder() -> RecorderForkGuard {
    RecorderForkGuard { _recorder: recorder::RECORDER.lock() }
}
