//! What a block holds after its pages have been remapped or purged.

use std::hint::black_box;
use std::io::Read;

use pool_core::global;

use crate::isolation::{run_isolated, run_isolated_with};
use crate::{MIB, allocate_block};

/// Frees `hole` below a live block, and allocates one that needs more than it, which remaps it.
fn remap_from_hole(hole: Vec<u8>) -> [Vec<u8>; 2] {
    let (neighbour, larger_len) = (allocate_block(hole.len()), hole.len() + 2 * MIB);
    drop(hole);
    [neighbour, allocate_block(larger_len)]
}

/// qemu-user reports success for a remap, and then no longer clears or reads the source.
#[test]
fn the_source_of_a_remap_is_zeroed_and_accepts_system_calls() {
    run_isolated("", || {
        let fill_zeroed = || {
            let mut zeros = black_box(vec![0_u8; 12 * MIB]);
            assert!(
                zeros == vec![0; 12 * MIB] && zeros.iter().step_by(4096).all(|&byte| byte == 0)
            );
            std::fs::File::open("/dev/zero").unwrap().read_exact(&mut zeros).unwrap();
            zeros.fill(1);
            black_box(zeros)
        };
        (0..4).for_each(|_| drop(fill_zeroed()));
        for _ in 0..3 {
            let _live_blocks = remap_from_hole(fill_zeroed());
            drop([fill_zeroed(), fill_zeroed()]);
            global::trim();
            drop([fill_zeroed(), fill_zeroed()]);
        }
    });
}

/// Asserts that `poison` aborts on a write to a freed block, with `before` and `after` around it.
fn assert_write_is_detected(before: fn(), after: fn()) {
    let output = run_isolated_with(&[("TENSOR_POOL", "poison")], || {
        let [mut hole, _neighbour] = [12 * MIB; 2].map(allocate_block);
        let dangling = black_box(hole.as_mut_ptr());
        drop(hole);
        before();
        // SAFETY: none. This is the fault under test, and the neighbour keeps the page mapped.
        unsafe { dangling.add(5 * MIB).write_volatile(7) };
        after();
    });
    if let Some(output) = output {
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && stderr.contains("write after free at 0x"), "{stderr}");
    }
}

#[test]
fn poison_checks_a_page_before_it_is_remapped() {
    assert_write_is_detected(|| (), || drop(allocate_block(40 * MIB)));
}

#[test]
fn poison_checks_a_page_before_it_is_purged() {
    assert_write_is_detected(|| (), || _ = global::trim());
}

#[test]
fn poison_detects_a_write_to_a_purged_page() {
    assert_write_is_detected(|| _ = global::trim(), || drop(allocate_block(12 * MIB)));
}

#[test]
fn poison_detects_a_write_to_the_source_of_a_remap() {
    assert_write_is_detected(
        || std::mem::forget(allocate_block(40 * MIB)),
        || drop(allocate_block(12 * MIB)),
    );
}
