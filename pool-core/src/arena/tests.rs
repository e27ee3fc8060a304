use std::alloc::System;

use super::{Block, GRANULE, RecordBuffer, Request};

type Arena = super::Arena<(), System>;

fn create_arena(granule_count: usize) -> Arena {
    let mut arena = Arena::new_in(System);
    arena.swap_records(RecordBuffer::with_capacity_in(64, System).unwrap());
    arena.add_region(0..granule_count * GRANULE).unwrap();
    arena
}

fn try_allocate(arena: &mut Arena, request: Request) -> Option<Block> {
    (arena.allocate_dirty(request))
        .or_else(|| arena.allocate_in_hole(arena.find_hole(request)?, request, None))
}

fn allocate<const N: usize>(arena: &mut Arena, granule_counts: [usize; N]) -> [Block; N] {
    granule_counts.map(|count| try_allocate(arena, Request::from_len(count * GRANULE)).unwrap())
}

#[test]
fn the_smallest_extent_that_fits_is_selected() {
    let mut arena = create_arena(10_000);
    let [larger, _, best, _, smaller, _] = allocate(&mut arena, [1010, 1, 1005, 1, 999, 1]);
    for block in [&best, &smaller, &larger] {
        arena.free(block.id);
    }
    assert_eq!(allocate(&mut arena, [1000])[0].range.start, best.range.start);
}

#[test]
fn adjacent_free_extents_coalesce() {
    let mut arena = create_arena(30);
    let [low, middle, high] = allocate(&mut arena, [10, 10, 10]);
    for block in [low, high, middle] {
        arena.free(block.id);
    }
    assert!(arena.allocate_dirty(Request::from_len(30 * GRANULE)).is_some());
}

#[test]
fn dirty_memory_is_preferred_to_a_better_fit_in_clean_memory() {
    let mut arena = create_arena(110);
    let [used] = allocate(&mut arena, [100]);
    arena.free(used.id);
    assert!(allocate(&mut arena, [10])[0].zeroed_range.is_empty());
}

#[test]
fn a_miss_starts_in_the_dirty_memory_below_the_clean() {
    let mut arena = create_arena(100);
    let [used] = allocate(&mut arena, [10]);
    arena.free(used.id);
    let [larger] = allocate(&mut arena, [15]);
    assert_eq!((larger.range.start, larger.zeroed_range), (0, 10 * GRANULE..15 * GRANULE));
}

#[test]
fn alignment_padding_stays_free_and_an_aligned_block_is_reused_without_padding() {
    let mut arena = create_arena(48);
    let request = Request { len: 16 * GRANULE, align: 16 * GRANULE, offset: 0 };
    allocate(&mut arena, [1]);
    let aligned = try_allocate(&mut arena, request).unwrap();
    assert_eq!(aligned.range.start, 16 * GRANULE);
    allocate(&mut arena, [15, 16]);
    arena.free(aligned.id);
    assert_eq!(arena.allocate_dirty(request).unwrap().range, aligned.range);
}

#[test]
fn a_block_grows_over_free_space_but_not_over_another_block() {
    let mut arena = create_arena(100);
    let [low, high] = allocate(&mut arena, [10, 10]);
    assert_eq!(arena.find_hole_above(low.id, GRANULE), None);
    arena.free(high.id);
    assert_eq!(arena.find_hole_above(low.id, 91 * GRANULE), None);
    assert!(arena.find_hole_above(low.id, 90 * GRANULE).is_some());
}

#[test]
fn an_adjacent_region_extends_the_top_region() {
    let mut arena = create_arena(10);
    arena.add_region(10 * GRANULE..30 * GRANULE).unwrap();
    assert_eq!(allocate(&mut arena, [30])[0].range, 0..30 * GRANULE);
}

#[test]
fn only_regions_without_a_busy_block_are_removed() {
    let mut arena = create_arena(10);
    arena.add_region(20 * GRANULE..40 * GRANULE).unwrap();
    let [_live, freed] = allocate(&mut arena, [10, 15]);
    arena.free(freed.id);
    assert_eq!(arena.remove_free_region(|_, _| ()), Some(20 * GRANULE..40 * GRANULE));
    assert_eq!(arena.remove_free_region(|_, _| ()), None);
    assert_eq!((arena.get_mapped_bytes(), arena.get_dirty_bytes()), (10 * GRANULE, 0));
}

#[test]
fn random_programs_agree_with_a_shadow_map() {
    for seed in 0..20 {
        let mut rng = fastrand::Rng::with_seed(seed);
        super::model::run(core::iter::repeat_with(|| [rng.u8(..), rng.u8(..)]).take(1500));
    }
}
