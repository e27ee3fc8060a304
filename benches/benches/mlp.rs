//! One MLP's training step in each framework, on the pool. `TENSOR_POOL=off` gives the baseline.

use benches::workloads::{MLP, prepare_training};
use criterion::Criterion;
use examples::models::burn::BurnClassifier;
use examples::models::candle::CandleClassifier;
use examples::models::ndarray::NdarrayClassifier;

pool_core::install!();

fn main() -> anyhow::Result<()> {
    let mut criterion = Criterion::default().configure_from_args();
    let mut group = criterion.benchmark_group("mlp-step");
    for (framework, mut job) in [
        ("ndarray", prepare_training::<NdarrayClassifier>(MLP, 128)?),
        ("candle", prepare_training::<CandleClassifier>(MLP, 128)?),
        ("burn", prepare_training::<BurnClassifier>(MLP, 128)?),
    ] {
        group.bench_function(framework, |bencher| {
            bencher.iter(|| (job.step)(0).expect("the step runs"))
        });
    }
    group.finish();
    criterion.final_summary();
    Ok(())
}
