//! For any sequence of operations, the arena agrees with a shadow model of its granules.

#![no_main]

libfuzzer_sys::fuzz_target!(|program: &[u8]| {
    pool_core::run_arena_program(program.as_chunks().0.iter().copied());
});
