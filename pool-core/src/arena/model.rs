//! Runs a program on an arena and on a map with one state per granule, and panics if they differ.

use core::ops::Range;
use std::alloc::System;
use std::vec;
use std::vec::Vec;

use super::{Arena, Block, ExtentId, GRANULE, RecordBuffer, Request, State};

const GRANULE_COUNT: usize = 2048;
const PAGE_SIZE: usize = 16 * GRANULE;

struct Model {
    arena: Arena<(), System>,
    /// `None` for a granule that is in no region.
    states: Vec<Option<State>>,
    live_blocks: Vec<ExtentId>,
}

/// Each instruction is an operation and its argument. Any bytes are a valid program.
pub fn run(program: impl IntoIterator<Item = [u8; 2]>) {
    let mut model = Model {
        arena: Arena::new_in(System),
        states: vec![None; GRANULE_COUNT],
        live_blocks: Vec::new(),
    };
    for [operation, argument] in program {
        if let Some(capacity) = model.arena.get_required_capacity() {
            model.arena.swap_records(RecordBuffer::with_capacity_in(capacity, System).unwrap());
        }
        model.execute(operation, argument.into());
        let dirty_count = model.states.iter().filter(|&&state| state == Some(State::Dirty)).count();
        assert_eq!(model.arena.get_dirty_bytes(), dirty_count * GRANULE);
        assert_eq!(model.arena.get_mapped_bytes(), model.states.iter().flatten().count() * GRANULE);
    }
}

impl Model {
    fn execute(&mut self, operation: u8, argument: usize) -> Option<()> {
        let len = (1 + argument % 100) * GRANULE;
        let page_size = (operation >= 128).then_some(PAGE_SIZE);
        let index = argument.checked_rem(self.live_blocks.len());
        match operation % 32 {
            0..10 => {
                let align = GRANULE << (operation / 32 % 4 * 2);
                let request = Request { len, align, offset: argument * GRANULE % align };
                let hit = self.arena.allocate_dirty(request);
                let block = hit.or_else(|| {
                    self.arena.allocate_in_hole(self.arena.find_hole(request)?, request, page_size)
                })?;
                assert_eq!(block.range.start % align, request.offset);
                self.mark_busy(&block, len);
                self.live_blocks.push(block.id);
            }
            10..20 => {
                let id = self.live_blocks.swap_remove(index?);
                self.change_state(self.arena.get_range(id), Some(State::Busy), Some(State::Dirty));
                self.arena.free(id);
            }
            20 | 21 => {
                let id = self.live_blocks[index?];
                let hole = self.arena.find_hole_above(id, len)?;
                let request = Request::from_len(len);
                let upper = self.arena.allocate_in_hole(hole, request, page_size).unwrap();
                assert_eq!(upper.range.start, self.arena.get_range(id).end);
                self.mark_busy(&upper, len);
                self.arena.join(id, upper.id);
            }
            22 => {
                let id = self.live_blocks[index?];
                let range = self.arena.get_range(id);
                let upper = (len < range.len()).then(|| self.arena.split(id, range.start + len))?;
                self.live_blocks.push(upper.unwrap());
            }
            23 | 24 => {
                let id = self.arena.take_dirty_pages(len, PAGE_SIZE)?;
                let pages = self.arena.get_range(id);
                assert!(
                    pages.start.is_multiple_of(PAGE_SIZE) && pages.end.is_multiple_of(PAGE_SIZE)
                );
                assert!((PAGE_SIZE..len + PAGE_SIZE).contains(&pages.len()));
                self.change_state(pages, Some(State::Dirty), Some(State::Clean));
                self.arena.free_clean(id);
            }
            25 | 26 => {
                let id = self.arena.find_largest_dirty()?;
                let start = self.arena.get_range(id).end.saturating_sub(len);
                let (id, dirty) = self.arena.take_for_purge(id, start).unwrap();
                self.change_state(dirty, Some(State::Dirty), Some(State::Clean));
                self.change_state(self.arena.get_range(id), Some(State::Clean), Some(State::Clean));
                self.arena.free_clean(id);
            }
            27 => {
                let pages = self.arena.remove_clean_pages(page_size.is_some(), PAGE_SIZE)?;
                self.change_state(pages, Some(State::Clean), None);
            }
            28 => {
                let region = self.arena.remove_free_region(|range, is_dirty| {
                    let expected = Some(if is_dirty { State::Dirty } else { State::Clean });
                    let states = &mut self.states[get_granules(range)];
                    assert!(states.iter_mut().all(|state| state.take() == expected));
                })?;
                self.change_state(region, None, None);
            }
            _ => {
                let top_end = self.arena.get_top_hole().filter(|_| page_size.is_none());
                let start = top_end.map_or(argument / 2 * PAGE_SIZE, |hole| hole.end);
                let region = start..start + len.next_multiple_of(PAGE_SIZE);
                let states = self.states.get(get_granules(region.clone()))?;
                states.iter().all(Option::is_none).then_some(())?;
                self.change_state(region.clone(), None, Some(State::Clean));
                self.arena.add_region(region.clone()).unwrap();
                let hole = self.arena.get_top_hole().unwrap();
                assert!(hole.start <= region.start && hole.end == region.end);
                assert!(self.arena.find_hole(Request::from_len(hole.len())).is_some());
            }
        }
        Some(())
    }

    fn mark_busy(&mut self, block: &Block, len: usize) {
        assert!((len..len + PAGE_SIZE).contains(&block.range.len()));
        self.change_state(block.zeroed_range.clone(), Some(State::Clean), Some(State::Busy));
        for range in block.get_dirty_ranges() {
            self.change_state(range, Some(State::Dirty), Some(State::Busy));
        }
    }

    fn change_state(&mut self, range: Range<usize>, from: Option<State>, to: Option<State>) {
        for state in &mut self.states[get_granules(range)] {
            assert_eq!(core::mem::replace(state, to), from);
        }
    }
}

fn get_granules(range: Range<usize>) -> Range<usize> {
    range.start / GRANULE..range.end / GRANULE
}
