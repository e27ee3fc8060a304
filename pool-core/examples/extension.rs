//! The pool inside a library that another program loads, such as a Python extension.

pool_core::install!();

/// Allocates and frees a tensor of `bytes`, and returns the pool's cached bytes.
#[unsafe(no_mangle)]
pub extern "C" fn allocate_and_free(bytes: usize) -> usize {
    drop(std::hint::black_box(vec![1_u8; bytes]));
    pool_core::global::stats().free_bytes
}

/// Allocates a tensor during `dlopen`, under the dynamic linker's lock.
#[cfg(target_os = "linux")]
#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = {
    extern "C" fn allocate_table() {
        drop(std::hint::black_box(vec![1_u8; 1 << 20]));
    }
    allocate_table
};
