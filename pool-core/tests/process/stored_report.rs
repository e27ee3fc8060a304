//! Compatibility with `report-v1.json`, which release 0.1.0 wrote for the same workload.

use pool_core::{DeviceStats, global, span, step};
use serde_json::Value;

use crate::isolation::run_isolated;

/// These depend on timing, on the heap's policy or on wording, so only their types are compared.
const VARIABLE_KEYS: [&str; 7] =
    ["free_bytes", "hits", "misses", "timeline", "notes", "rate_bytes", "piling_up"];

fn run_stored_workload() {
    global::register_device("gpu", || {
        Some(DeviceStats { busy_bytes: 7, peak_busy_bytes: Some(9), free_bytes: 1 })
    });
    let mut leaked = Vec::new();
    for _ in 0..40 {
        let _model = span("model");
        leaked.push(std::hint::black_box(vec![1_u8; 64 << 10]));
        let _head = span("head");
        drop(std::hint::black_box(vec![1_u8; 1 << 20]));
        step();
    }
    std::mem::forget(leaked);
}

/// Asserts that `current` has every key of `stored`, with the same type and, if `is_exact`, value.
fn assert_compatible(stored: &Value, current: &Value, path: &str, is_exact: bool) {
    assert_eq!(std::mem::discriminant(stored), std::mem::discriminant(current), "type of {path}");
    match (stored, current) {
        (Value::Object(members), _) => members.iter().for_each(|(key, value)| {
            let is_exact = is_exact && !VARIABLE_KEYS.contains(&key.as_str());
            assert_compatible(value, &current[key], &format!("{path}.{key}"), is_exact);
        }),
        (Value::Array(stored_rows), Value::Array(rows)) => {
            assert!(!is_exact || stored_rows.len() == rows.len(), "length of {path}");
            for (stored_row, row) in stored_rows.iter().zip(rows) {
                assert_compatible(stored_row, row, path, is_exact);
            }
        }
        _ => assert!(!is_exact || stored == current, "{path} was {stored} and is {current}"),
    }
}

#[test]
fn the_json_keeps_every_key_and_value_of_format_version_1() {
    run_isolated("watch", || {
        run_stored_workload();
        let report = global::report();
        assert!(!report.timeline.is_empty());
        assert_eq!(report.growth.as_ref().unwrap().rate_bytes, 64 << 10);
        let [stored, current] = [include_str!("report-v1.json"), &report.to_json()]
            .map(|text| serde_json::from_str(text).unwrap());
        assert_compatible(&stored, &current, "report", true);
    });
}
