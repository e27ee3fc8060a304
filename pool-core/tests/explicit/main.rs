//! The parts that work without `std`, under an allocator that checks every free.

mod allocator;
mod caching;
mod checking_allocator;
mod conformance;
mod options;
mod pool;
mod pool_model;
mod region;
mod shared_data;

#[global_allocator]
static ALLOCATOR: checking_allocator::CheckingAllocator = checking_allocator::CheckingAllocator;

/// Runs `test`, and asserts that it frees everything it allocates.
fn assert_no_leaks(test: impl FnOnce()) {
    // A thread's first use of a pool may set up thread-local state.
    drop(pool_core::TensorPool::new().rent::<u8>(1));
    let before = checking_allocator::get_live_bytes();
    test();
    assert_eq!(checking_allocator::get_live_bytes(), before);
}
