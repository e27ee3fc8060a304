//! A dependency that lets numbers be compared with a type of its own, as serde_json does, would keep
//! this from compiling in every program that adopts the pool.

// Other crates may turn on tracing-subscriber's JSON.
#![cfg(all(feature = "std", not(feature = "tracing")))]

pool_core::install!();

#[test]
fn installing_the_pool_does_not_affect_type_inference() {
    assert_eq!(Vec::<usize>::new().as_slice(), &[]);
}
