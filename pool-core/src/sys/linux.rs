//! Services that only Linux provides. `not_linux.rs` has their substitutes.

use core::ffi::{CStr, c_void};
use core::ptr;
use core::sync::atomic::Ordering::{AcqRel, Acquire};
use core::sync::atomic::{AtomicU32, AtomicUsize};
use core::time::Duration;
use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;

/// Returns the resident bytes of the process that no file backs.
pub(crate) fn read_anonymous_bytes() -> Option<usize> {
    let mut buffer = [0; 128];
    let len = File::open("/proc/self/statm").ok()?.read(&mut buffer).ok()?;
    let mut page_counts = str::from_utf8(&buffer[..len]).ok()?.split(' ').skip(1).map(str::parse);
    let [resident, file_backed]: [usize; 2] =
        [page_counts.next()?.ok()?, page_counts.next()?.ok()?];
    Some(resident.saturating_sub(file_backed) * super::pages::linux::get_page_size())
}

/// Whether the administrator allows transparent huge pages, which `MADV_COLLAPSE` does not check.
pub(crate) fn are_huge_pages_enabled() -> bool {
    std::fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled")
        .is_ok_and(|modes| !modes.contains("[never]"))
}

/// Sleeps for `timeout`, or until [`wake_waiter`] is called, unless `word` differs from `expected`.
pub(crate) fn wait_on_word(word: &AtomicU32, expected: u32, timeout: Duration) {
    // SAFETY: zeros are a valid `timespec`, and both pointers outlive the call.
    unsafe {
        let mut time: libc::timespec = core::mem::zeroed();
        (time.tv_sec, time.tv_nsec) = (timeout.as_secs() as _, timeout.subsec_nanos() as _);
        let operation = libc::FUTEX_WAIT | libc::FUTEX_PRIVATE_FLAG;
        libc::syscall(libc::SYS_futex, word.as_ptr(), operation, expected, &raw const time);
    }
}

pub(crate) fn wake_waiter(word: &AtomicU32) {
    let operation = libc::FUTEX_WAKE | libc::FUTEX_PRIVATE_FLAG;
    // SAFETY: the kernel uses the address only as a key.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), operation, 1) };
}

/// Makes `malloc` return its free pages to the kernel.
pub(crate) fn trim_system_allocator() {
    #[cfg(target_env = "gnu")]
    // SAFETY: `malloc_trim` has no preconditions.
    let _ = unsafe { libc::malloc_trim(0) };
}

/// Runs `handler` when this thread exits, in place of any earlier one. Returns false on failure.
///
/// A `thread_local!` destructor would never run if it were registered in a key's destructor.
pub(crate) fn set_thread_exit_handler(handler: fn()) -> bool {
    extern "C" fn run_handler(handler: *mut c_void) {
        // SAFETY: the key's only non-null values are the `fn()` pointers stored below.
        unsafe { core::mem::transmute::<*mut c_void, fn()>(handler)() };
    }

    // Unlike a `Once`, this has no intermediate state that a forked child could inherit.
    const NO_KEY: usize = usize::MAX;
    static KEY: AtomicUsize = AtomicUsize::new(NO_KEY);
    // SAFETY: each key that is used or deleted was created here, and the published one is never deleted.
    unsafe {
        if KEY.load(Acquire) == NO_KEY {
            let mut key = 0;
            if libc::pthread_key_create(&mut key, Some(run_handler)) != 0 {
                return false;
            }
            super::pin_library();
            if KEY.compare_exchange(NO_KEY, key as usize, AcqRel, Acquire).is_err() {
                libc::pthread_key_delete(key);
            }
        }
        libc::pthread_setspecific(KEY.load(Acquire) as _, handler as *const c_void) == 0
    }
}

/// Returns the file size of the executable or library that contains this code.
pub(super) fn get_binary_size() -> Option<usize> {
    let mut info = core::mem::MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: `dladdr` fills `info` when it succeeds, and the name lasts while this code is loaded.
    let path = unsafe {
        let is_library = libc::dladdr(get_binary_size as *const c_void, info.as_mut_ptr()) != 0
            && !is_executable(info.assume_init().dli_fbase);
        if is_library { CStr::from_ptr(info.assume_init().dli_fname) } else { c"/proc/self/exe" }
    };
    std::fs::metadata(OsStr::from_bytes(path.to_bytes())).ok()?.len().try_into().ok()
}

/// Whether `base_address` is that of the executable, and not of a shared library.
pub(super) fn is_executable(base_address: *mut c_void) -> bool {
    let mut info = core::mem::MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: `dladdr` only compares the address, and fills `info` when it succeeds.
    unsafe {
        let program_headers = ptr::without_provenance(libc::getauxval(libc::AT_PHDR) as usize);
        libc::dladdr(program_headers, info.as_mut_ptr()) != 0
            && info.assume_init().dli_fbase == base_address
    }
}
