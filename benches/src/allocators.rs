//! The allocators under comparison, and a global allocator that dispatches to one of them.

use std::alloc::{GlobalAlloc, Layout, System};
use std::ffi::CStr;
use std::process::Command;
use std::ptr::NonNull;
use std::sync::OnceLock;

use anyhow::{Result, ensure};
use pool_core::GlobalPool;

/// The baseline of every speed-up.
pub const SYSTEM: &str = "system";
/// The pool as `install!()` configures it.
pub const POOL: &str = "pool";

const SELECTION_VARIABLE: &CStr = c"BENCH_ALLOCATOR";

/// Huge pages, no `mmap` for large blocks, and no trimming.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
const GLIBC_TUNING: &str = "glibc.malloc.hugetlb=1:glibc.malloc.mmap_max=0:\
    glibc.malloc.trim_threshold=68719476736:glibc.malloc.top_pad=67108864";

const HEAPTRACK_LIBRARY: &str = "/usr/lib/heaptrack/libheaptrack_preload.so";

/// An allocator with the environment variables that tune it.
pub struct AllocatorConfig {
    /// The name on the command line and in the reports.
    pub name: &'static str,
    /// Whether it is another entry with a memory profiler turned on.
    pub is_profiler: bool,
    allocator: &'static (dyn GlobalAlloc + Sync),
    environment: &'static [(&'static str, &'static str)],
}

/// Every allocator in this build. The first is the baseline.
pub static ALLOCATORS: &[AllocatorConfig] = &[
    AllocatorConfig::new(SYSTEM, &System),
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    AllocatorConfig {
        environment: &[("GLIBC_TUNABLES", GLIBC_TUNING)],
        ..AllocatorConfig::new("tuned-glibc", &System)
    },
    #[cfg(feature = "peers")]
    AllocatorConfig::new("mimalloc", &mimalloc::MiMalloc),
    #[cfg(feature = "peers")]
    AllocatorConfig::new("jemalloc", &tikv_jemallocator::Jemalloc),
    #[cfg(feature = "peers")]
    AllocatorConfig::new("snmalloc", &snmalloc_rs::SnMalloc),
    AllocatorConfig::new(POOL, &GlobalPool::new()),
    #[cfg(feature = "peers")]
    AllocatorConfig::new("pool-over-mimalloc", &GlobalPool::over(mimalloc::MiMalloc)),
    AllocatorConfig {
        is_profiler: true,
        environment: &[("TENSOR_POOL", "report")],
        ..AllocatorConfig::new("pool-report", &GlobalPool::new())
    },
    // Only heaptrack's recording is timed, without the process that interprets and compresses it.
    AllocatorConfig {
        is_profiler: true,
        environment: &[("LD_PRELOAD", HEAPTRACK_LIBRARY), ("DUMP_HEAPTRACK_OUTPUT", "/dev/null")],
        ..AllocatorConfig::new("heaptrack", &System)
    },
];

impl AllocatorConfig {
    const fn new(name: &'static str, allocator: &'static (dyn GlobalAlloc + Sync)) -> Self {
        Self { name, is_profiler: false, allocator, environment: &[] }
    }

    /// Makes `command`, a program that installs [`SelectedAllocator`], run with this allocator and no inherited tuning.
    pub fn configure_command(&self, command: &mut Command) -> Result<()> {
        // The dynamic loader would only print a warning.
        ensure!(
            !self.environment.contains(&("LD_PRELOAD", HEAPTRACK_LIBRARY))
                || std::fs::exists(HEAPTRACK_LIBRARY)?,
            "{HEAPTRACK_LIBRARY} does not exist; install heaptrack"
        );
        command.env_remove("GLIBC_TUNABLES").env_remove("TENSOR_POOL");
        command
            .env(&*SELECTION_VARIABLE.to_string_lossy(), self.name)
            .envs(self.environment.iter().copied());
        Ok(())
    }
}

/// Whether `name` is a third-party allocator.
pub fn is_peer(name: &str) -> bool {
    !name.starts_with(POOL) && ALLOCATORS.iter().any(|x| x.name == name && !x.is_profiler)
}

/// The allocator that [`AllocatorConfig::configure_command`] chose, or else the system's.
///
/// One binary serves all allocators, so that they run the same machine code around the same
/// indirect call.
pub struct SelectedAllocator;

#[inline]
fn get_selected_allocator() -> &'static (dyn GlobalAlloc + Sync) {
    static SELECTION: OnceLock<&'static (dyn GlobalAlloc + Sync)> = OnceLock::new();
    *SELECTION.get_or_init(|| {
        // SAFETY: no thread modifies the environment, so `getenv` returns null or a C string that stays valid.
        let name = unsafe {
            NonNull::new(libc::getenv(SELECTION_VARIABLE.as_ptr()))
                .map(|name| CStr::from_ptr(name.as_ptr()).to_bytes())
        };
        let selected = ALLOCATORS.iter().find(|allocator| Some(allocator.name.as_bytes()) == name);
        selected.unwrap_or(&ALLOCATORS[0]).allocator
    })
}

// SAFETY: every call goes to one allocator, which is chosen once and without allocating.
unsafe impl GlobalAlloc for SelectedAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: `layout` has a non-zero size, as `GlobalAlloc` requires of the caller.
        unsafe { get_selected_allocator().alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: `layout` has a non-zero size, as `GlobalAlloc` requires of the caller.
        unsafe { get_selected_allocator().alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: `block` is live and has `layout`; the selection never changes, so it came from this allocator.
        unsafe { get_selected_allocator().dealloc(block, layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        // SAFETY: as for `dealloc`, and the caller guarantees that `new_size` is valid for `layout.align()`.
        unsafe { get_selected_allocator().realloc(block, layout, new_size) }
    }
}
