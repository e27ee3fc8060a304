//! `TensorPool` as an `Allocator`.

use core::alloc::{Allocator, GlobalAlloc, Layout};
use core::ptr::{self, NonNull};

use super::TensorPool;
use super::buffer::Buffer;
use super::request::{Contents, Request};
use super::store::Store;
use crate::allocator_bridge::forward_to_global_alloc;
use crate::sync::get_thread_shard;

/// Collections share the pool's buffers, limits and statistics with leases.
///
/// ```
/// let pool = pool_core::TensorPool::new();
/// for _ in 0..3 {
///     let mut tokens = Vec::with_capacity_in(1000, &pool);
///     tokens.push(7_u32);
///     assert_eq!(pool.stats().busy_bytes, 4000);
/// }
/// assert_eq!((pool.stats().misses, pool.stats().hits), (1, 2));
/// ```
///
/// A block grows and shrinks in place within its size class. A block too large to cache is resized
/// by the upstream allocator. A buffer that a block has used is zeroed before it becomes a lease.
// SAFETY: blocks come from the store's `GlobalAlloc`. The store and its upstream are in an `Arc`,
// so they do not move, and they live as long as any clone of this handle.
unsafe impl<A: Allocator> Allocator for TensorPool<A> {
    forward_to_global_alloc!(Self::get_store);
}

#[inline(always)]
fn create_request(layout: Layout) -> Request {
    Request::for_block(get_thread_shard(), layout)
}

impl<A: Allocator> Store<A> {
    #[inline(always)]
    fn allocate_block(&self, layout: Layout, contents: Contents) -> *mut u8 {
        let buffer = self.acquire_buffer(create_request(layout), contents);
        buffer.map_or(ptr::null_mut(), |buffer| buffer.as_ptr())
    }

    /// Whether the options reject every buffer for `request`.
    fn is_never_cached(&self, request: Request) -> bool {
        !self.options.enabled
            || !self.is_cacheable(request)
            || request.size > self.options.max_pool_size_bytes
    }
}

// SAFETY: each block is an exclusively owned buffer with the layout from `get_buffer_layout`, which
// has the requested alignment and at least the requested size.
unsafe impl<A: Allocator> GlobalAlloc for Store<A> {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        self.allocate_block(layout, Contents::Uninitialized)
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        self.allocate_block(layout, Contents::Zeroed)
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        let request = create_request(layout);
        self.subtract_block_usage(request);
        let size = self.get_buffer_layout(request).size();
        // SAFETY: `dealloc` requires a live block of this store with `layout`. The options are
        // immutable, so `size` is the size that its buffer has in `upstream`.
        unsafe {
            self.insert_buffer(
                request,
                Buffer::from_raw_parts(NonNull::new_unchecked(block), size),
            );
        }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        // SAFETY: `realloc` requires that `new_size` is valid for the alignment.
        let new_layout = unsafe { Layout::from_size_align_unchecked(new_size, layout.align()) };
        let requests @ [old_request, new_request] = [layout, new_layout].map(create_request);
        let [old_buffer, new_buffer] = requests.map(|request| self.get_buffer_layout(request));
        let resized = if old_buffer == new_buffer {
            block
        } else if requests.into_iter().any(|request| self.is_never_cached(request)) {
            // SAFETY: `realloc` requires a live block, which `upstream` allocated as `old_buffer`.
            // The comparison selects the method whose size precondition holds.
            let result = unsafe {
                let block = NonNull::new_unchecked(block);
                if new_buffer.size() > old_buffer.size() {
                    self.upstream.grow(block, old_buffer, new_buffer)
                } else {
                    self.upstream.shrink(block, old_buffer, new_buffer)
                }
            };
            let Ok(resized) = result else { return ptr::null_mut() };
            resized.as_ptr().cast()
        } else {
            // Copying leaves a buffer of each size in the cache, so repeated growth never misses.
            let moved = self.allocate_block(new_layout, Contents::Uninitialized);
            if !moved.is_null() {
                // SAFETY: the blocks are live and distinct, and both hold the copied size.
                // `realloc` requires that `block` has `layout`.
                unsafe {
                    moved.copy_from_nonoverlapping(block, layout.size().min(new_size));
                    self.dealloc(block, layout);
                }
            }
            return moved;
        };
        self.subtract_block_usage(old_request);
        self.add_usage(new_request);
        resized
    }
}
