//! The memory pool that CubeCL keeps for a GPU or other device. It needs no feature of this crate.

use burn::tensor::{Device, ExecutionError};
use pool_core::DeviceStats;

/// Returns the statistics of the device's pool, or `None` on a backend without one, such as `flex`.
///
/// CubeCL does not track the peak.
pub fn stats(device: &Device) -> Option<DeviceStats> {
    let usage = device.memory_pool_usage()?;
    let free_bytes = usage.bytes_reserved.saturating_sub(usage.bytes_in_use + usage.bytes_padding);
    Some(DeviceStats { busy_bytes: usage.bytes_in_use, peak_busy_bytes: None, free_bytes })
}

/// Synchronises the device, releases its cached memory, and returns the released size in bytes.
pub fn trim(device: &Device) -> Result<u64, ExecutionError> {
    let get_reserved_bytes = || {
        device.sync().map(|()| device.memory_pool_usage().map_or(0, |usage| usage.bytes_reserved))
    };
    let bytes_before = get_reserved_bytes()?;
    device.memory_cleanup();
    Ok(bytes_before.saturating_sub(get_reserved_bytes()?))
}

/// Registers the device under `name` for reports, metrics and the dashboard.
#[cfg(feature = "std")]
pub fn register(name: &str, device: &Device) {
    let device = device.clone();
    pool_core::global::register_device(name, move || stats(&device));
}
