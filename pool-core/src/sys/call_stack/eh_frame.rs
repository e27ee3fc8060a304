//! Unwinds x86-64 stacks with the binary's `.eh_frame`, and caches the rule for each address.
//!
//! The system's unwinder interprets the tables again for every frame, which takes longer than a
//! small tensor operation. This one takes no lock and allocates nothing, so it is safe during a
//! panic, `dlopen`, `fork` or thread exit. It stops at the first frame outside this binary.

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};
use core::{ptr, slice};

use gimli::{
    BaseAddresses, CfaRule, EhFrame, EhFrameHdr, NativeEndian, Register, RegisterRule,
    UnwindContext, UnwindContextStorage, UnwindSection, UnwindTableRow, X86_64,
};

unsafe extern "C" {
    /// The linker defines this as the ELF header of the executable or library that contains it.
    safe static __ehdr_start: libc::Elf64_Ehdr;
}

const CACHE_BITS: u32 = 13;

/// Two-way associative. Each entry is a code offset above its rule, in one word, so Relaxed suffices.
static RULE_CACHE: [AtomicU64; 1 << CACHE_BITS] = [const { AtomicU64::new(0) }; 1 << CACHE_BITS];

/// How to compute the caller's registers. Offsets are in words.
#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct UnwindRule {
    /// From the base register up to the canonical frame address (CFA). 0 ends the stack.
    cfa_offset: u16,
    /// From the CFA down to the saved `rbp`. 0 if `rbp` is unchanged.
    rbp_offset: u8,
    /// 1 if the base register is `rbp`, and 0 if it is `rsp`.
    is_rbp_based: u8,
}

/// Writes return addresses to `buffer`, and returns their count.
#[inline(never)]
pub(super) fn unwind_stack(buffer: &mut [usize]) -> usize {
    let (mut address, mut rsp, mut rbp): (usize, usize, usize);
    // SAFETY: the instructions only copy registers to the declared outputs.
    unsafe {
        core::arch::asm!(
            "lea rax, [rip]", "mov rcx, rsp", "mov rdx, rbp",
            out("rax") address, out("rcx") rsp, out("rdx") rbp,
            options(nomem, nostack, preserves_flags),
        );
    }
    for (depth, slot) in buffer.iter_mut().enumerate() {
        // A return address may be the first byte of the next function.
        let rule = get_rule(address.wrapping_sub(1));
        let base = if rule.is_rbp_based == 1 { rbp } else { rsp };
        let cfa = base.wrapping_add(8 * usize::from(rule.cfa_offset));
        if rule.cfa_offset == 0 || cfa <= rsp {
            return depth;
        }
        // SAFETY: the compiler's unwind tables place the return address and the saved `rbp` at
        // these offsets in a frame of this thread, which is live because it called this function.
        unsafe {
            let frame_end = ptr::with_exposed_provenance::<usize>(cfa);
            address = frame_end.wrapping_sub(1).read_volatile();
            if rule.rbp_offset != 0 {
                rbp = frame_end.wrapping_sub(rule.rbp_offset.into()).read_volatile();
            }
        }
        (rsp, *slot) = (cfa, address);
    }
    buffer.len()
}

#[inline]
fn get_rule(address: usize) -> UnwindRule {
    let Ok(offset) = u32::try_from(address.wrapping_sub((&raw const __ehdr_start).addr())) else {
        return UnwindRule::default();
    };
    let index = (offset.wrapping_mul(0x9E37_79B9) >> (32 - CACHE_BITS)) as usize;
    let [newer, older] = [&RULE_CACHE[index], &RULE_CACHE[index ^ 1]];
    for entry in [newer, older] {
        let bits = entry.load(Relaxed);
        if (bits >> 32) as u32 == offset {
            return bytemuck::cast(bits as u32);
        }
    }
    let rule = parse_rule(address).unwrap_or_default();
    let bits = u64::from(offset) << 32 | u64::from(bytemuck::cast::<_, u32>(rule));
    older.store(newer.swap(bits, Relaxed), Relaxed);
    rule
}

/// Whether `address` is in this binary's code.
pub(super) fn is_in_binary(address: usize) -> bool {
    find_segment_at(address).is_some()
}

/// Keeps gimli's state on the stack. x86-64 has 17 registers that a rule can describe.
struct StackStorage;

impl UnwindContextStorage<usize> for StackStorage {
    type Rules = [(Register, RegisterRule<usize>); 32];
    type Stack = [UnwindTableRow<usize, Self>; 4];
}

/// Returns `None` outside this binary, at the outermost frame, and for a rule of another form.
#[cold]
#[inline(never)]
fn parse_rule(address: usize) -> Option<UnwindRule> {
    let header_bytes = find_segment(libc::PT_GNU_EH_FRAME, |_| true)?;
    let bases = BaseAddresses::default().set_eh_frame_hdr(header_bytes.as_ptr().addr() as u64);
    let header = EhFrameHdr::new(header_bytes, NativeEndian).parse(&bases, 8).ok()?;
    let start = header.eh_frame_ptr().direct().ok()? as usize;
    let segment = find_segment_at(start)?;
    let eh_frame = EhFrame::new(&segment[start - segment.as_ptr().addr()..], NativeEndian);
    let bases = bases.set_eh_frame(start as u64);

    let mut context = UnwindContext::<_, StackStorage>::new_in();
    let row = (header.table()?)
        .unwind_info_for_address(
            &eh_frame,
            &bases,
            &mut context,
            address as u64,
            EhFrame::cie_from_offset,
        )
        .ok()?;
    let &CfaRule::RegisterAndOffset { register: base @ (X86_64::RSP | X86_64::RBP), offset } =
        row.cfa()
    else {
        return None;
    };
    let rbp_offset = match row.register(X86_64::RBP) {
        None | Some(RegisterRule::SameValue) => 0,
        Some(RegisterRule::Offset(offset)) => u8::try_from(-offset / 8).ok()?,
        Some(_) => return None,
    };
    (row.register(X86_64::RA)? == RegisterRule::Offset(-8)).then_some(UnwindRule {
        cfa_offset: u16::try_from(offset / 8).ok()?,
        rbp_offset,
        is_rbp_based: u8::from(base == X86_64::RBP),
    })
}

fn find_segment_at(address: usize) -> Option<&'static [u8]> {
    find_segment(libc::PT_LOAD, |bytes| address.wrapping_sub(bytes.as_ptr().addr()) < bytes.len())
}

/// Returns the bytes of this binary's first matching read-only segment of type `kind`.
fn find_segment(kind: u32, is_match: impl Fn(&[u8]) -> bool) -> Option<&'static [u8]> {
    let header_address = (&raw const __ehdr_start).addr();
    // SAFETY: the program headers are mapped with the ELF header, at its `e_phoff`.
    let segments: &[libc::Elf64_Phdr] = unsafe {
        let first = ptr::with_exposed_provenance(header_address + __ehdr_start.e_phoff as usize);
        slice::from_raw_parts(first, __ehdr_start.e_phnum.into())
    };
    let first_load = segments.iter().find(|segment| segment.p_type == libc::PT_LOAD)?;
    let load_bias = header_address - first_load.p_vaddr as usize;
    let is_read_only = |flags| flags & (libc::PF_R | libc::PF_W) == libc::PF_R;
    let segments =
        segments.iter().filter(|segment| segment.p_type == kind && is_read_only(segment.p_flags));
    // SAFETY: a read-only segment is mapped and immutable while this binary's code runs.
    let mut contents = segments.map(|segment| unsafe {
        let start = ptr::with_exposed_provenance(load_bias + segment.p_vaddr as usize);
        slice::from_raw_parts(start, segment.p_filesz as usize)
    });
    contents.find(|bytes| is_match(bytes))
}

#[cfg(test)]
mod tests {
    use core::hint::black_box;

    use super::super::unwind_with_system;
    use super::*;

    /// The alignment makes a frame that holds it `rbp`-based.
    #[repr(align(256))]
    struct OverAligned(#[allow(dead_code)] u8);

    #[inline(never)]
    fn call_at_depth(depth: usize, callback: &dyn Fn()) {
        match depth {
            0 => callback(),
            _ if depth.is_multiple_of(2) => call_from_aligned_frame(depth, callback),
            _ => call_at_depth(depth - 1, callback),
        }
        black_box(depth);
    }

    #[inline(never)]
    fn call_from_aligned_frame(depth: usize, callback: &dyn Fn()) {
        let local = OverAligned(0);
        call_at_depth(depth - 1, callback);
        black_box(&local);
    }

    #[test]
    fn addresses_match_the_system_unwinder_with_a_cold_and_a_warm_cache() {
        for _ in 0..2 {
            call_at_depth(20, &|| {
                let (mut actual, mut expected) = ([0; 256], [0; 256]);
                let (depth, _) = (unwind_stack(&mut actual), unwind_with_system(&mut expected));
                // The innermost address is the call's own, and so differs.
                let callers = &actual[1..depth];
                assert!(callers.len() > 30, "{depth}");
                assert!(expected.windows(callers.len()).any(|window| window == callers));
                assert_eq!(unwind_stack(&mut [0; 5]), 5);
            });
        }
    }
}
