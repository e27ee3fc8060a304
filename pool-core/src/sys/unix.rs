//! Threads, clocks and `fork` handlers on Unix.

use core::ffi::c_void;
use core::mem::MaybeUninit;
use core::ptr;
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};
use core::time::Duration;

/// Takes no lock, unlike `std::io::stderr`.
pub(crate) fn write_stderr(bytes: &[u8]) {
    // SAFETY: `bytes` is valid for reads of its length.
    unsafe { libc::write(libc::STDERR_FILENO, bytes.as_ptr().cast(), bytes.len()) };
}

/// Starts a detached thread. Unlike `std::thread`, this never calls Rust's allocator.
pub(crate) fn spawn_thread(entry: fn()) -> bool {
    extern "C" fn start(entry: *mut c_void) -> *mut c_void {
        // SAFETY: the name is a C string within the limit of 15 bytes, and `spawn_thread` passed a `fn()`.
        let entry = unsafe {
            #[cfg(target_os = "linux")]
            libc::pthread_setname_np(libc::pthread_self(), c"tensor-pool".as_ptr());
            core::mem::transmute::<*mut c_void, fn()>(entry)
        };
        entry();
        ptr::null_mut()
    }

    // `mlockall` makes the whole stack resident. The default is for programs whose thread-local
    // storage exceeds this.
    const STACK_BYTES: usize = 1 << 20;
    let (mut all_signals, mut previous_mask) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    let (mut thread, mut attributes) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    pin_library();
    // SAFETY: each value is initialised by the call before the one that reads it.
    unsafe {
        if libc::pthread_attr_init(attributes.as_mut_ptr()) != 0 {
            return false;
        }
        libc::pthread_attr_setstacksize(attributes.as_mut_ptr(), STACK_BYTES);
        // The thread inherits this mask, so it never receives a signal that is meant for the program.
        libc::sigfillset(all_signals.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all_signals.as_ptr(), previous_mask.as_mut_ptr());
        let is_started = [attributes.as_ptr(), ptr::null()].into_iter().any(|attributes| {
            libc::pthread_create(thread.as_mut_ptr(), attributes, start, entry as *mut c_void) == 0
        });
        libc::pthread_sigmask(libc::SIG_SETMASK, previous_mask.as_ptr(), ptr::null_mut());
        libc::pthread_attr_destroy(attributes.as_mut_ptr());
        is_started && libc::pthread_detach(thread.assume_init()) == 0
    }
}

/// Keeps `dlclose` from unloading the library that this code is in, while a thread may run it.
pub(super) fn pin_library() {
    // It guards no data, so Relaxed is enough.
    static IS_PINNED: AtomicBool = AtomicBool::new(false);
    let mut info = MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: `dladdr` fills `info` when it succeeds, and `RTLD_NOLOAD` runs no new code.
    unsafe {
        // For the executable, `dlopen` would open files.
        if !IS_PINNED.swap(true, Relaxed)
            && libc::dladdr(pin_library as *const c_void, info.as_mut_ptr()) != 0
            && !super::linux::is_executable(info.assume_init().dli_fbase)
        {
            libc::dlopen(info.assume_init().dli_fname, libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        }
    }
}

/// Returns the CPU time of the whole process.
pub(crate) fn get_cpu_time() -> Duration {
    // SAFETY: an all-zero `timespec` is valid, and `clock_gettime` writes only to it.
    let time = unsafe {
        let mut time: libc::timespec = core::mem::zeroed();
        libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time);
        time
    };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

pub(crate) fn register_fork_handlers(
    prepare: extern "C" fn(),
    in_parent: extern "C" fn(),
    in_child: extern "C" fn(),
) {
    // SAFETY: the handlers are safe functions that take no arguments.
    unsafe { libc::pthread_atfork(Some(prepare), Some(in_parent), Some(in_child)) };
}
