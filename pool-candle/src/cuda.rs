//! Controls and statistics for the CUDA driver's memory pool, which candle allocates from.
//!
//! The driver gives cached memory back at every synchronisation unless it is told to keep it.
//!
//! ```no_run
//! let pool = pool_candle::cuda::keep_cache(0, 8 << 30)?;
//! println!("{}", pool.stats()?);
//! # Ok::<(), pool_candle::cuda::CudaError>(())
//! ```

use std::fmt;

use cudarc::driver::sys::CUmemPool_attribute::{
    self, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT,
    CU_MEMPOOL_ATTR_USED_MEM_CURRENT, CU_MEMPOOL_ATTR_USED_MEM_HIGH,
};
use cudarc::driver::{DriverError, result, sys};
use pool_core::DeviceStats;

const DRIVER: &str = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };

/// Why a device's pool could not be used.
#[derive(Debug)]
#[non_exhaustive]
pub enum CudaError {
    /// The driver's library could not be loaded, for this reason.
    NoDriver(String),
    /// There is no device of that ordinal.
    NoDevice {
        /// What was asked for.
        ordinal: usize,
        /// How many devices there are.
        count: usize,
    },
    /// The device of this ordinal has no memory pools, or its driver is too old for them.
    NoPools(usize),
    /// A call to the driver failed.
    Driver(DriverError),
}

/// Lets a device's pool hold on to `max_bytes`, busy and cached together, and shows the device in
/// reports and metrics as `cuda:ORDINAL`.
pub fn keep_cache(ordinal: usize, max_bytes: u64) -> Result<DevicePool, CudaError> {
    let pool = DevicePool::new(ordinal)?;
    pool.set(CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, max_bytes)?;
    pool_core::global::register_device(format!("cuda:{ordinal}"), move || pool.stats().ok());
    Ok(pool)
}

/// The memory pool that is current on one device.
#[derive(Clone, Copy, Debug)]
pub struct DevicePool {
    /// The pool is looked up at each call, so no handle outlives a pool that its owner destroys.
    device: sys::CUdevice,
}

impl DevicePool {
    /// The pool of the device that `candle_core::Device::new_cuda(ordinal)` uses. It changes nothing.
    pub fn new(ordinal: usize) -> Result<Self, CudaError> {
        // cudarc panics where the library or one of its functions is missing, so both are checked here.
        // SAFETY: the library is the one that cudarc loads, and the symbol is never called.
        let has_pool_calls = unsafe {
            let driver = libloading::Library::new(DRIVER)
                .map_err(|error| CudaError::NoDriver(error.to_string()))?;
            let found = driver.get::<*const ()>("cuDeviceGetMemPool").is_ok();
            std::mem::forget(driver);
            found
        };
        let count = match result::init() {
            Err(DriverError(sys::CUresult::CUDA_ERROR_NO_DEVICE)) => 0,
            outcome => outcome.and_then(|()| result::device::get_count())? as usize,
        };
        if ordinal >= count {
            return Err(CudaError::NoDevice { ordinal, count });
        }
        let pool = Self { device: result::device::get(ordinal as i32)? };
        let supported = sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED;
        // SAFETY: the device came from the driver.
        if !has_pool_calls || unsafe { result::device::get_attribute(pool.device, supported)? } == 0
        {
            return Err(CudaError::NoPools(ordinal));
        }
        Ok(pool)
    }

    /// A free counts once its stream has reached it.
    pub fn stats(&self) -> Result<DeviceStats, CudaError> {
        let busy_bytes = self.get(CU_MEMPOOL_ATTR_USED_MEM_CURRENT)?;
        Ok(DeviceStats {
            busy_bytes,
            peak_busy_bytes: Some(self.get(CU_MEMPOOL_ATTR_USED_MEM_HIGH)?.max(busy_bytes)),
            free_bytes: self.get(CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)?.saturating_sub(busy_bytes),
        })
    }

    /// Lowers the peak to what is busy now.
    pub fn reset_peak(&self) -> Result<(), CudaError> {
        self.set(CU_MEMPOOL_ATTR_USED_MEM_HIGH, 0)
    }

    /// Gives the cached memory back, and returns how many bytes that was.
    ///
    /// Synchronise the device first: memory whose free the host has not seen complete stays.
    pub fn trim(&self) -> Result<u64, CudaError> {
        let before = self.get(CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)?;
        // SAFETY: the handle has just come from the driver.
        unsafe { result::mem_pool::trim_to(self.handle()?, 0)? };
        Ok(before.saturating_sub(self.get(CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)?))
    }

    fn handle(&self) -> Result<sys::CUmemoryPool, DriverError> {
        // SAFETY: the device came from the driver.
        unsafe { result::device::get_mem_pool(self.device) }
    }

    fn get(&self, attribute: CUmemPool_attribute) -> Result<u64, CudaError> {
        let mut value = 0_u64;
        // SAFETY: the handle has just come from the driver, and each attribute used here is a `u64`.
        unsafe {
            result::mem_pool::get_attribute(self.handle()?, attribute, (&raw mut value).cast())?
        };
        Ok(value)
    }

    fn set(&self, attribute: CUmemPool_attribute, mut value: u64) -> Result<(), CudaError> {
        // SAFETY: as for `get`.
        unsafe {
            result::mem_pool::set_attribute(self.handle()?, attribute, (&raw mut value).cast())?
        };
        Ok(())
    }
}

impl From<DriverError> for CudaError {
    fn from(error: DriverError) -> Self {
        Self::Driver(error)
    }
}

impl From<CudaError> for candle_core::Error {
    fn from(error: CudaError) -> Self {
        Self::Cuda(Box::new(error))
    }
}

impl fmt::Display for CudaError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoDriver(cause) => write!(f, "no CUDA driver: cannot load {DRIVER} ({cause})"),
            Self::NoDevice { ordinal, count } => {
                write!(f, "no CUDA device {ordinal}: there are {count}")
            }
            Self::NoPools(ordinal) => {
                write!(f, "CUDA device {ordinal} or its driver has no memory pools")
            }
            Self::Driver(error) => write!(f, "the CUDA driver failed: {error}"),
        }
    }
}

impl std::error::Error for CudaError {}
