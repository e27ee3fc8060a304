//! Times steps that allocate, write and synchronise on the first GPU, with and without `keep_cache`.

use std::time::Instant;

use cudarc::driver::CudaContext;
use pool_candle::cuda::keep_cache;

const STEPS: u32 = 50;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    keep_cache(0, 0).map_err(|error| error.to_string())?;
    let stream = CudaContext::new(0)?.default_stream();
    // These are the driver calls behind candle's `Tensor::zeros`, its drop and `Device::synchronize`.
    let step = |bytes| {
        drop(stream.alloc_zeros::<u8>(bytes)?);
        stream.synchronize()
    };
    println!("|  MiB | Default, ms | Kept, ms | Speed-up |\n|---:|---:|---:|---:|");
    for mib in [1, 4, 16, 64, 256, 1024] {
        let mut times = [0.0; 2];
        for (time, max_bytes) in times.iter_mut().zip([0, u64::MAX]) {
            keep_cache(0, max_bytes)?.trim()?;
            step(mib << 20)?;
            let start = Instant::now();
            (0..STEPS).try_for_each(|_| step(mib << 20))?;
            *time = (start.elapsed() / STEPS).as_secs_f64() * 1e3;
        }
        println!(
            "| {mib:4} | {:11.3} | {:8.3} | {:8.2} |",
            times[0],
            times[1],
            times[0] / times[1]
        );
    }
    Ok(())
}
