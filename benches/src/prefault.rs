//! Makes the hypervisor back the memory that a process is about to fault in.
//!
//! A guest with free page reporting returns free huge pages to its host within seconds, after which
//! their first touch costs ten times as much. A process that waits for its turn would pay that for
//! memory that it otherwise frees and reuses at once.

/// The current and peak RSS of a process in bytes, or zeros if they cannot be read.
pub fn read_current_and_peak_rss(_process_id: u32) -> [usize; 2] {
    cfg_select! {
        target_os = "linux" => {
            let status = procfs::process::Process::new(_process_id as i32).and_then(|x| x.status());
            let kibs = status.map_or([None; 2], |status| [status.vmrss, status.vmhwm]);
            kibs.map(|kib| (kib.unwrap_or(0) << 10) as usize)
        }
        _ => [0; 2],
    }
}

/// Writes and frees `_bytes` of huge pages, which the kernel then hands out first.
pub fn prefault_free_memory(_bytes: usize) {
    #[cfg(target_os = "linux")]
    if let Ok(mapping) = memmap2::MmapMut::map_anon(_bytes) {
        // A kernel that refuses either advice only makes the timings noisier.
        let _ = mapping.advise(memmap2::Advice::HugePage);
        let _ = mapping.advise(memmap2::Advice::PopulateWrite);
    }
}
