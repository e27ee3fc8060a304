//! The process-wide settings that apply to weak pools.

#![forbid(unsafe_code)]

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};
use core::time::Duration;

use crate::{Settings, settings, sys};

#[derive(Clone, Copy)]
pub(super) struct Policy {
    /// False under `TENSOR_POOL=off`.
    pub(super) is_enabled: bool,
    pub(super) is_poisoned: bool,
    pub(super) has_reclaim_thread: bool,
    pub(super) idle_delay: Duration,
}

const IS_SET: u64 = 1;
const IS_ENABLED: u64 = 2;
const IS_POISONED: u64 = 4;
const HAS_RECLAIM_THREAD: u64 = 8;
const FLAG_BITS: u32 = 4;

/// The flags, and above them the idle delay in milliseconds. One word needs no lock on the return
/// path or across `fork`. It guards no other data, so Relaxed suffices.
static POLICY: AtomicU64 = AtomicU64::new(0);

fn encode_policy(settings: &Settings, is_enabled: bool) -> u64 {
    let encode_flag = |flag, is_set| if is_enabled && is_set { flag } else { 0 };
    let idle_millis = settings.idle_delay.as_millis().min((u64::MAX >> FLAG_BITS).into()) as u64;
    idle_millis << FLAG_BITS
        | IS_SET
        | encode_flag(IS_ENABLED, true)
        | encode_flag(IS_POISONED, settings.poison)
        | encode_flag(HAS_RECLAIM_THREAD, settings.release_thread)
}

#[inline]
pub(super) fn load() -> Policy {
    let bits = POLICY.load(Relaxed);
    Policy {
        is_enabled: bits & IS_ENABLED != 0,
        is_poisoned: bits & IS_POISONED != 0,
        has_reclaim_thread: bits & HAS_RECLAIM_THREAD != 0,
        idle_delay: Duration::from_millis(bits >> FLAG_BITS),
    }
}

pub(crate) fn configure(settings: &Settings, is_enabled: bool) {
    POLICY.store(encode_policy(settings, is_enabled), Relaxed);
}

/// Reads `TENSOR_POOL` if nothing has called [`configure`], as in a program without `GlobalPool`.
pub(super) fn load_environment_if_unset() {
    if POLICY.load(Relaxed) == 0 {
        let text = sys::read_settings_variable();
        let mut settings = Settings::default();
        settings.apply(&text, drop);
        let bits = encode_policy(&settings, settings::is_enabled(&text));
        let _ = POLICY.compare_exchange(0, bits, Relaxed, Relaxed);
    }
}
