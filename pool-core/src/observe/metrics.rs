//! The statistics as gauges and counters of the `metrics` facade.

use std::string::String;

use metrics::{counter, gauge};

use crate::GlobalStats;

const HOST: &str = "host";

pub(crate) fn publish_stats(host: &GlobalStats) {
    for (device, stats) in
        super::devices::devices().into_iter().chain([(String::from(HOST), (*host).into())])
    {
        let labels = [("device", device)];
        gauge!("tensor_pool_busy_bytes", &labels).set(stats.busy_bytes as f64);
        gauge!("tensor_pool_free_bytes", &labels).set(stats.free_bytes as f64);
        if let Some(peak) = stats.peak_busy_bytes {
            gauge!("tensor_pool_peak_busy_bytes", &labels).set(peak as f64);
        }
    }
    counter!("tensor_pool_hits_total", "device" => HOST).absolute(host.hits);
    counter!("tensor_pool_misses_total", "device" => HOST).absolute(host.misses);
    counter!("tensor_pool_allocated_bytes_total", "device" => HOST).absolute(host.allocated_bytes);
}
