//! The `--device` flag of the candle programs.

use anyhow::{Context, Result, ensure};
use candle_core::Device;

/// The candle backend that a program runs on.
#[derive(Clone, Copy, Debug, Default, clap::ValueEnum)]
pub enum DeviceKind {
    /// The host
    #[default]
    Cpu,
    /// The first NVIDIA GPU; needs a build with `--features candle-nn/cuda`
    Cuda,
}

impl DeviceKind {
    /// Opens the device.
    pub fn open_device(self) -> Result<Device> {
        match self {
            Self::Cpu => Ok(Device::Cpu),
            Self::Cuda => {
                ensure!(
                    candle_core::utils::cuda_is_available(),
                    "--device cuda needs candle's CUDA backend; rebuild with `--features candle-nn/cuda`"
                );
                Device::new_cuda(0).context("cannot open CUDA device 0")
            }
        }
    }
}
