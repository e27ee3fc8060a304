use core::alloc::Layout;
use std::vec::Vec;

use super::*;

fn select_class(size: usize) -> Class {
    Class::from_layout(Layout::from_size_align(size, 1).unwrap()).unwrap()
}

fn allocate_and_free(class: Class, block_count: usize) {
    let allocate = |_| pop(class).unwrap_or_else(|| allocate_from_system(class, false));
    for block in (0..block_count).map(allocate).collect::<Vec<_>>() {
        // SAFETY: the block was allocated for this class just above.
        unsafe {
            if !push(block, class) {
                free_to_system(block, class);
            }
        }
    }
}

fn count_cached_blocks(class: Class) -> usize {
    let blocks: Vec<_> = core::iter::from_fn(|| pop(class)).collect();
    // SAFETY: the blocks came off this class's list.
    assert!(blocks.iter().all(|&block| unsafe { push(block, class) }));
    blocks.len()
}

#[test]
fn the_cache_grows_until_it_holds_the_working_set() {
    let class = select_class(1024);
    (0..5).for_each(|_| allocate_and_free(class, 100));
    assert_eq!(count_cached_blocks(class), 100);
    CACHE.with(|cache| cache.reset(State::Closed));
}

#[test]
fn an_overflow_leaves_no_block_of_any_class_cached() {
    let (unused, overflowing) = (select_class(512), select_class(1024));
    allocate_and_free(unused, 4);
    allocate_and_free(overflowing, MAX_CAPACITY / 1024 + 1);
    assert_eq!([unused, overflowing].map(count_cached_blocks), [0, 0]);
    CACHE.with(|cache| cache.reset(State::Closed));
}

#[test]
fn nothing_is_cached_after_the_thread_exit_handler() {
    let class = select_class(64);
    allocate_and_free(class, 4);
    assert!(count_cached_blocks(class) >= 4);
    abandon_cache();
    allocate_and_free(class, 4);
    assert_eq!(count_cached_blocks(class), 0);
}
