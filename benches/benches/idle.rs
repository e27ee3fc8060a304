//! Each allocator's RSS 8 s after a thread has freed 1 GiB and become idle.

use std::hint::black_box;
use std::time::Duration;

use anyhow::{Result, ensure};
use benches::allocators::{ALLOCATORS, SelectedAllocator};
use examples::report::format_number;
use examples::usage;

#[global_allocator]
static ALLOCATOR: SelectedAllocator = SelectedAllocator;

fn main() -> Result<()> {
    if std::env::args().any(|argument| argument == "--measure") {
        let (sender, receiver) = std::sync::mpsc::channel();
        std::thread::spawn(move || {
            drop(black_box(vec![vec![1_u8; 16 << 20]; 64]));
            sender.send(()).map(|()| std::thread::sleep(Duration::MAX))
        });
        receiver.recv()?;
        std::thread::sleep(Duration::from_secs(8));
        println!("{} MiB", format_number(usage::read_rss_mib(), 0));
        return Ok(());
    }
    for allocator in ALLOCATORS.iter().filter(|allocator| !allocator.is_profiler) {
        let mut command = usage::build_rerun_command()?;
        allocator.configure_command(command.arg("--measure"))?;
        let output = command.output()?;
        ensure!(output.status.success(), "the run under {} failed", allocator.name);
        print!("{:20}{}", allocator.name, String::from_utf8(output.stdout)?);
    }
    Ok(())
}
