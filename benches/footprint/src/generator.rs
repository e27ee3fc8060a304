//! Generates a program from a seed. Every thread runs the same phases, with its own random numbers.

use std::alloc::{Layout, alloc, alloc_zeroed, dealloc, handle_alloc_error, realloc};
use std::fmt;
use std::hint::black_box;
use std::ops::RangeInclusive;
use std::sync::{Arc, Barrier};
use std::thread;

use fastrand::Rng;

const MIN_SIZE: usize = 1 << 10;
const MAX_SIZE: usize = 256 << 20;
const PAGE_SIZE: usize = 4 << 10;

pub struct Program {
    seed: u64,
    thread_count: usize,
    /// Whether the workers stay parked after the last phase, or exit.
    parks_threads: bool,
    /// The allocation sites of a phase run interleaved.
    phases: Vec<Vec<Site>>,
}

/// One place in a program that allocates. The counts are for each thread.
#[derive(Debug)]
struct Site {
    sizes: RangeInclusive<usize>,
    align: usize,
    is_zeroed: bool,
    /// Each block draws the fraction that is written from this range.
    written_fractions: RangeInclusive<f64>,
    pattern: Pattern,
    /// Whether every page of a zeroed block is read.
    is_read: bool,
    resize: Resize,
    allocation_count: usize,
    /// When this many blocks are live, each allocation first frees one.
    live_count: usize,
    eviction: Eviction,
    /// One live block in this many is never freed. 0 frees them all at the end of the phase.
    survivor_interval: usize,
}

#[derive(Clone, Copy, Debug)]
enum Pattern {
    Prefix,
    Suffix,
    /// The prefix of each of this many equal rows.
    Rows(usize),
    RandomPages,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Resize {
    None,
    Doubling,
    Linear,
    Shrink,
}

#[derive(Clone, Copy, Debug)]
enum Eviction {
    Oldest,
    Newest,
    Random,
}

fn draw_log_uniform(rng: &mut Rng, range: RangeInclusive<usize>) -> usize {
    let (low, high) = (*range.start() as f64, *range.end() as f64);
    ((low * (high / low).powf(rng.f64())).round() as usize).clamp(*range.start(), *range.end())
}

fn choose<T: Copy>(rng: &mut Rng, options: &[T]) -> T {
    options[rng.usize(..options.len())]
}

impl Program {
    pub fn generate(seed: u64) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let thread_count = if rng.bool() { 1 } else { draw_log_uniform(rng, 2..=256) };
        let phases = (0..rng.usize(1..=4))
            .map(|_| {
                let site_count = rng.usize(1..=3);
                (0..site_count).map(|_| Site::generate(rng, thread_count * site_count)).collect()
            })
            .collect();
        Self { seed, thread_count, parks_threads: rng.bool(), phases }
    }

    pub fn run(self) {
        let shared = Arc::new((Barrier::new(self.thread_count), self));
        let (barrier, program) = &*shared;
        let workers: Vec<_> = (1..program.thread_count)
            .map(|thread_index| {
                let shared = shared.clone();
                thread::spawn(move || {
                    shared.1.run_phases(thread_index, &shared.0);
                    if shared.1.parks_threads {
                        thread::sleep(std::time::Duration::MAX);
                    }
                })
            })
            .collect();
        program.run_phases(0, barrier);
        if !program.parks_threads {
            workers.into_iter().for_each(|worker| worker.join().unwrap());
        }
    }

    /// The barriers make the peak of live bytes independent of the scheduler.
    fn run_phases(&self, thread_index: usize, barrier: &Barrier) {
        let rng = &mut Rng::with_seed(self.seed << 16 | thread_index as u64);
        for sites in &self.phases {
            let mut live: Vec<Vec<Block>> = sites.iter().map(|_| Vec::new()).collect();
            let step_count = sites.iter().map(|site| site.allocation_count).max().unwrap_or(0);
            for step in 0..step_count {
                for (site, blocks) in sites.iter().zip(&mut live) {
                    let count_before = |step: usize| step * site.allocation_count / step_count;
                    if count_before(step + 1) > count_before(step) {
                        site.run_step(rng, blocks, count_before(step));
                    }
                }
            }
            barrier.wait();
            for (site, blocks) in sites.iter().zip(live) {
                let is_survivor =
                    |index: &usize| (index + 1).is_multiple_of(site.survivor_interval);
                let survivors =
                    blocks.into_iter().enumerate().filter(|(index, _)| is_survivor(index));
                survivors.for_each(std::mem::forget);
            }
            barrier.wait();
        }
    }
}

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} threads, parked: {}", self.thread_count, self.parks_threads)?;
        for (index, sites) in self.phases.iter().enumerate() {
            sites.iter().try_for_each(|site| write!(f, "\n  phase {index}: {site:.3?}"))?;
        }
        Ok(())
    }
}

impl Site {
    /// `share_count` sites and threads divide the budgets of a phase.
    fn generate(rng: &mut Rng, share_count: usize) -> Self {
        let lowest_fraction = 1.0 / draw_log_uniform(rng, 1..=1000) as f64;
        let written_fractions = match rng.u8(..8) {
            0..4 => 1.0..=1.0,
            4 | 5 => lowest_fraction..=lowest_fraction,
            6 => lowest_fraction..=1.0,
            _ => [0.0, 0.5, 0.75, 0.9].map(|fraction| fraction..=fraction)[rng.usize(..4)].clone(),
        };
        let fraction = written_fractions.end().max(1.0 / 16.0);
        let to_capacity =
            |written_bytes: usize| (written_bytes as f64 / fraction) as usize / share_count;
        let max_size = draw_log_uniform(rng, MIN_SIZE..=MAX_SIZE.min(to_capacity(MAX_SIZE)));
        let min_size = (max_size / choose(rng, &[1, 1, 2, 16])).max(MIN_SIZE);
        let max_count = 100_000 / share_count;
        let live_count = (to_capacity(draw_log_uniform(rng, 4 << 20..=320 << 20)) / max_size)
            .clamp(1, max_count / 2);
        let allocation_count = (to_capacity(draw_log_uniform(rng, 64 << 20..=768 << 20))
            / max_size)
            .clamp(live_count, max_count);
        let is_zeroed = rng.u8(..3) == 0;
        let row_count = draw_log_uniform(rng, 2..=256);
        Self {
            sizes: min_size..=max_size,
            align: choose(rng, &[1, 4, 8, 8, 16, 16, 16, 32, 64, 4096, 2 << 20])
                .min(max_size.next_power_of_two()),
            is_zeroed,
            written_fractions,
            pattern: choose(
                rng,
                &[
                    Pattern::Prefix,
                    Pattern::Prefix,
                    Pattern::Suffix,
                    Pattern::Rows(row_count),
                    Pattern::RandomPages,
                ],
            ),
            is_read: is_zeroed && rng.u8(..4) == 0,
            resize: if rng.u8(..3) == 0 {
                choose(rng, &[Resize::Doubling, Resize::Linear, Resize::Shrink])
            } else {
                Resize::None
            },
            allocation_count,
            live_count,
            eviction: choose(rng, &[Eviction::Oldest, Eviction::Newest, Eviction::Random]),
            survivor_interval: choose(rng, &[0, 0, 0, 8, 64]),
        }
    }

    fn run_step(&self, rng: &mut Rng, blocks: &mut Vec<Block>, step: usize) {
        if blocks.len() == self.live_count {
            blocks.swap_remove(match self.eviction {
                Eviction::Oldest => step % blocks.len(),
                Eviction::Newest => blocks.len() - 1,
                Eviction::Random => rng.usize(..blocks.len()),
            });
        }
        let size = draw_log_uniform(rng, self.sizes.clone());
        let (low, high) = self.written_fractions.clone().into_inner();
        let fraction = low + (high - low) * rng.f64();
        let first_size =
            if matches!(self.resize, Resize::Doubling | Resize::Linear) { size / 8 } else { size };
        let mut block = Block::allocate(first_size, self.align, self.is_zeroed);
        if self.is_read {
            block.check_zeros();
        }
        block.write(rng, 0, fraction, self.pattern);
        while block.layout.size() + 8 < size {
            let old_size = block.layout.size();
            block.resize(
                old_size + if self.resize == Resize::Doubling { old_size } else { first_size },
            );
            block.write(rng, old_size, fraction, self.pattern);
        }
        if self.resize == Resize::Shrink {
            block.resize(rng.usize(size / 8..size));
        }
        blocks.push(block);
    }
}

/// An owned allocation, of which any part may be uninitialised.
struct Block {
    pointer: *mut u8,
    layout: Layout,
}

impl Block {
    fn allocate(size: usize, align: usize, is_zeroed: bool) -> Self {
        let layout = Layout::from_size_align(size, align).unwrap();
        // SAFETY: every size is at least an eighth of `MIN_SIZE`.
        let pointer = unsafe { if is_zeroed { alloc_zeroed(layout) } else { alloc(layout) } };
        if pointer.is_null() {
            handle_alloc_error(layout);
        }
        Self { pointer: black_box(pointer), layout }
    }

    fn resize(&mut self, size: usize) {
        let layout = Layout::from_size_align(size, self.layout.align()).unwrap();
        // SAFETY: the block is live with its layout, and the new one is valid and not empty.
        self.pointer = black_box(unsafe { realloc(self.pointer, self.layout, size) });
        if self.pointer.is_null() {
            handle_alloc_error(layout);
        }
        self.layout = layout;
    }

    /// The block was allocated zeroed, and has not been written.
    fn check_zeros(&self) {
        for offset in (0..self.layout.size()).step_by(PAGE_SIZE) {
            // SAFETY: the offset is in the block, which is initialised.
            assert_eq!(unsafe { self.pointer.add(offset).read_volatile() }, 0);
        }
    }

    /// Writes about `fraction` of the bytes from the offset `start` on.
    fn write(&mut self, rng: &mut Rng, start: usize, fraction: f64, pattern: Pattern) {
        let len = self.layout.size() - start;
        let scale = |len: usize| ((len as f64 * fraction) as usize).min(len);
        let fill = |offset: usize, count: usize| {
            assert!(offset + count <= len);
            // SAFETY: the assertion keeps the range in the block.
            unsafe { black_box(self.pointer).add(start + offset).write_bytes(1, count) };
        };
        match pattern {
            Pattern::Prefix => fill(0, scale(len)),
            Pattern::Suffix => fill(len - scale(len), scale(len)),
            Pattern::Rows(count) => {
                (0..count).for_each(|row| fill(row * (len / count), scale(len / count)))
            }
            Pattern::RandomPages => {
                let offsets = (0..len).step_by(PAGE_SIZE).filter(|_| rng.f64() < fraction);
                offsets.for_each(|offset| fill(offset, PAGE_SIZE.min(len - offset)));
            }
        }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: the block is live with its layout.
        unsafe { dealloc(self.pointer, self.layout) };
    }
}
