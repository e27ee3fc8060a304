//! Interned call stacks, in bounded memory from the system allocator.

use std::alloc::System;
use std::vec::Vec;

/// Outer frames beyond this depth are not captured.
pub(super) const MAX_STACK_DEPTH: usize = 128;
/// Above either limit, a new stack is recorded as the empty stack.
const MAX_STACKS: usize = 16_384;
const MAX_ADDRESSES: usize = 1 << 20;

/// A direct-mapped cache of table IDs. The caller verifies a hit, and otherwise searches its index.
#[derive(Clone)]
pub(super) struct LookupCache(Vec<u16, System>);

impl LookupCache {
    const INDEX_BITS: u32 = 12;

    pub(super) fn new() -> Self {
        let mut slots = Vec::new_in(System);
        slots.resize(1 << Self::INDEX_BITS, 0);
        Self(slots)
    }

    #[inline]
    pub(super) fn get_slot(&mut self, key: &[usize]) -> &mut u16 {
        let sum = key.iter().fold(0_u64, |sum, &word| sum.rotate_left(7).wrapping_add(word as u64));
        &mut self.0[(sum.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> (64 - Self::INDEX_BITS)) as usize]
    }
}

/// 0 is the empty stack.
pub(super) type StackId = u16;

#[derive(Clone)]
pub(super) struct StackTable {
    /// The concatenation of all stacks.
    addresses: Vec<usize, System>,
    /// Stack `id` ends at `ends[id - 1]` in `addresses`.
    ends: Vec<usize, System>,
    /// Sorted by the stacks' bytes.
    index: Vec<StackId, System>,
    cache: LookupCache,
}

impl StackTable {
    pub(super) fn new() -> Self {
        Self {
            addresses: Vec::new_in(System),
            ends: Vec::new_in(System),
            index: Vec::new_in(System),
            cache: LookupCache::new(),
        }
    }

    /// Returns the return addresses, innermost first.
    #[inline]
    pub(super) fn get_addresses(&self, id: StackId) -> &[usize] {
        let get_end =
            |id: StackId| id.checked_sub(1).map_or(0, |index| self.ends[usize::from(index)]);
        &self.addresses[get_end(id.saturating_sub(1))..get_end(id)]
    }

    #[inline]
    pub(super) fn intern_stack(&mut self, stack: &[usize]) -> StackId {
        if stack.is_empty() {
            return 0;
        }
        let mut id = *self.cache.get_slot(stack);
        if self.get_addresses(id) != stack {
            id = self.get_or_insert(stack);
            *self.cache.get_slot(stack) = id;
        }
        id
    }

    #[cold]
    fn get_or_insert(&mut self, stack: &[usize]) -> StackId {
        let get_key = |stack| (<[usize]>::len(stack), bytemuck::cast_slice::<_, u8>(stack));
        let position = match self
            .index
            .binary_search_by_key(&get_key(stack), |&id| get_key(self.get_addresses(id)))
        {
            Ok(position) => return self.index[position],
            Err(position) => position,
        };
        let has_capacity = self.ends.len() < MAX_STACKS
            && self.addresses.len() + stack.len() <= MAX_ADDRESSES
            && self.addresses.try_reserve(stack.len()).is_ok()
            && self.ends.try_reserve(1).and(self.index.try_reserve(1)).is_ok();
        if !has_capacity {
            return 0;
        }
        self.addresses.extend_from_slice(stack);
        self.ends.push(self.addresses.len());
        self.index.insert(position, self.ends.len() as StackId);
        self.ends.len() as StackId
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stacks_are_interned_up_to_the_limit() {
        let mut table = StackTable::new();
        let create_stack = |index: usize| [7, index.wrapping_mul(0x9E37_79B9), 9];
        for index in (0..100_000).chain(0..100) {
            let (stack, id) = (create_stack(index), table.intern_stack(&create_stack(index)));
            assert_eq!(table.get_addresses(id), if index < MAX_STACKS { &stack[..] } else { &[] });
        }
        assert_eq!(table.addresses.len(), 3 * MAX_STACKS);
    }
}
