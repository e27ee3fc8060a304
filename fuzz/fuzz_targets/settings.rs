//! Any text parses to settings or a one-line error, and a trailing line ending changes neither.

#![no_main]

use pool_core::Settings;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let parsed = text.parse::<Settings>();
    if let Err(error) = &parsed {
        assert_eq!(error.to_string().lines().count(), 1);
    }
    assert_eq!(format!("{text}\r\n").parse(), parsed);
});
