//! The registry of accelerators that reports and metrics include.

use std::collections::BTreeMap;
use std::string::String;
use std::sync::Arc;
use std::vec::Vec;

use crate::DeviceStats;
use crate::sync::Lock;

pub(super) type Devices = BTreeMap<String, Arc<dyn Fn() -> Option<DeviceStats> + Send + Sync>>;

pub(super) static DEVICES: Lock<Devices> = Lock::new(BTreeMap::new());

/// Adds a device to reports and metrics, and replaces any earlier device of that `name`.
///
/// `stats` is called for each report. `pool-candle` and `pool-burn` call this for their devices.
pub fn register_device(
    name: impl Into<String>,
    stats: impl Fn() -> Option<DeviceStats> + Send + Sync + 'static,
) {
    let name = name.into();
    let replaced = DEVICES.lock().insert(name, Arc::new(stats));
    drop(replaced);
}

/// Returns the statistics of each registered device that has any, sorted by name.
pub fn devices() -> Vec<(String, DeviceStats)> {
    let devices = DEVICES.lock().clone();
    devices.into_iter().filter_map(|(name, stats)| Some((name, stats()?))).collect()
}
