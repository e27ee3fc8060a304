//! A device's default dtypes. `Device::settings` takes a process-wide lock, which would add a tenth
//! to the construction of a small tensor, so with `std` each thread caches the result.

#![forbid(unsafe_code)]

use alloc::vec::Vec;

use burn::tensor::Device;
use burn_std::DeviceSettings;

type Cache = Vec<(Device, DeviceSettings)>;

#[inline]
pub(crate) fn get_settings(device: &Device) -> DeviceSettings {
    find_settings(device).unwrap_or_else(|| device.settings())
}

#[inline]
pub(crate) fn is_cached(device: &Device) -> bool {
    find_settings(device).is_some()
}

/// Call this only after a tensor was created on `device`, which makes its settings immutable.
#[cold]
pub(crate) fn cache_settings(device: Device) {
    with_cache(|cache| {
        let settings = device.settings();
        cache.push((device, settings));
    });
}

#[inline]
fn find_settings(device: &Device) -> Option<DeviceSettings> {
    with_cache(|cache| cache.iter().find(|(cached, _)| cached == device).map(|entry| entry.1))?
}

/// Returns `None` while the thread exits.
#[cfg(feature = "std")]
#[inline]
fn with_cache<R>(access: impl FnOnce(&mut Cache) -> R) -> Option<R> {
    std::thread_local!(static CACHE: core::cell::RefCell<Cache> = const { core::cell::RefCell::new(Vec::new()) });
    CACHE.try_with(|cache| access(&mut cache.borrow_mut())).ok()
}

#[cfg(not(feature = "std"))]
fn with_cache<R>(_: impl FnOnce(&mut Cache) -> R) -> Option<R> {
    None
}
