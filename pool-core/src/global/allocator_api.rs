//! `GlobalPool` as the allocator of a single collection.

use core::alloc::{Allocator, Layout};
use core::ptr::NonNull;

use super::GlobalPool;
use crate::allocator_bridge::forward_to_global_alloc;

/// Pools one collection, whether or not a `GlobalPool` is the global allocator.
///
/// ```
/// use pool_core::{GlobalPool, global};
///
/// let activations = Vec::<f32, _>::with_capacity_in(1 << 20, GlobalPool::new());
/// assert_eq!(global::stats().busy_bytes, 4 << 20);
/// ```
///
/// A pool [over](GlobalPool::over) another allocator does not implement the trait, because
/// `GlobalAlloc` does not guarantee that blocks stay valid when their allocator moves.
// SAFETY: blocks come from `GlobalAlloc`, and belong to the static heap or to `System`, so moving
// or dropping this value does not invalidate them.
unsafe impl Allocator for GlobalPool {
    forward_to_global_alloc!(core::convert::identity);
}
