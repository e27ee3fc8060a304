//! Short runs, because there are many cases. Criterion's own flags lengthen them.

use std::time::Duration;

use criterion::Criterion;

pub fn create_quick_criterion() -> Criterion {
    let criterion = Criterion::default()
        .warm_up_time(Duration::from_millis(150))
        .measurement_time(Duration::from_millis(400));
    criterion.sample_size(10).nresamples(2000).configure_from_args()
}
