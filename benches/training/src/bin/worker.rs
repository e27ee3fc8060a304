//! One measurement on the pool, or on the system allocator under `TENSOR_POOL=off`.

pool_candle::install!();

fn main() -> anyhow::Result<()> {
    training_benches::run_worker()
}
