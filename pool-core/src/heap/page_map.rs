//! A radix tree from a block's address to its record, so that a block needs no header.

use core::alloc::{GlobalAlloc, Layout};
use core::num::NonZeroU32;
use core::ptr;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use core::sync::atomic::{AtomicPtr, AtomicU32};
use std::alloc::System;

use crate::arena::ExtentId;

/// The smallest block. Two live blocks therefore never start in the same unit of this size.
pub(crate) const MIN_BLOCK_BYTES: usize = 16 << 10;

/// A leaf covers 64 MiB, an interior node 128 GiB, and the root 48 bits of address space.
const LEAF_LEN: usize = 1 << 12;
const NODE_LEN: usize = 1 << 11;

type Leaf = [AtomicU32; LEAF_LEN];
type Node<T> = [AtomicPtr<T>; NODE_LEN];

/// The record of a live block.
#[derive(Clone, Copy)]
pub(super) struct Location {
    pub(super) shard_index: usize,
    pub(super) id: ExtentId,
}

/// Nodes are published with Release and never freed while the map lives. An entry is accessed
/// only by its block's owner, and ownership is transferred with synchronisation, so Relaxed is enough.
pub(super) struct PageMap {
    root: Node<Node<Leaf>>,
}

impl PageMap {
    pub(super) const fn new() -> Self {
        Self { root: [const { AtomicPtr::new(ptr::null_mut()) }; _] }
    }

    /// Returns `None` if `address` exceeds 48 bits or a node cannot be allocated.
    #[inline]
    pub(super) fn insert(&self, address: usize, location: Location) -> Option<()> {
        let entry = (location.shard_index as u32) << ExtentId::BITS | location.id.0.get();
        self.get_entry(address)?.store(entry, Relaxed);
        Some(())
    }

    /// Returns what was last inserted for `address`.
    #[inline]
    pub(super) fn get(&self, address: usize) -> Option<Location> {
        let entry = self.get_entry(address)?.load(Relaxed);
        let id = ExtentId(NonZeroU32::new(entry & ((1 << ExtentId::BITS) - 1))?);
        Some(Location { shard_index: (entry >> ExtentId::BITS) as usize, id })
    }

    #[inline]
    fn get_entry(&self, address: usize) -> Option<&AtomicU32> {
        let key = address / MIN_BLOCK_BYTES;
        // SAFETY: both node types are arrays of atomics, for which zero bytes are valid.
        unsafe {
            let node = get_child(self.root.get(key / LEAF_LEN / NODE_LEN)?)?;
            Some(&get_child(&node[key / LEAF_LEN % NODE_LEN])?[key % LEAF_LEN])
        }
    }
}

/// Returns the node that `link` points to, and allocates it if it is missing.
///
/// # Safety
///
/// Zero bytes are a valid `T`, and only this function stores to `link`.
#[inline]
unsafe fn get_child<T>(link: &AtomicPtr<T>) -> Option<&T> {
    #[cold]
    fn allocate_child<T>(link: &AtomicPtr<T>) -> *mut T {
        // SAFETY: a node's size is not 0, and one that lost the race was never shared.
        unsafe {
            let child = System.alloc_zeroed(Layout::new::<T>());
            match link.compare_exchange(ptr::null_mut(), child.cast(), AcqRel, Acquire) {
                Err(_) if !child.is_null() => System.dealloc(child, Layout::new::<T>()),
                _ => {}
            }
        }
        link.load(Acquire)
    }

    // SAFETY: a non-null link points to a zero-initialised `T` that outlives the borrow of `link`.
    unsafe { link.load(Acquire).as_ref().or_else(|| allocate_child(link).as_ref()) }
}
