//! The prefetch instruction, and the level of the cache that it fills.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::{_MM_HINT_T0, _MM_HINT_T1, _mm_prefetch};
#[cfg(target_arch = "x86_64")]
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// A plain flag, since detecting a feature may call a function, and a call would spill a kernel's registers.
#[cfg(target_arch = "x86_64")]
static FILLS_L1: AtomicBool = AtomicBool::new(false);

/// Zen 5 decodes up to 9% faster when weights are prefetched into L1. Intel's cores prefetch into L2, which can wait
/// for more lines at once. Only AMD's processors have SSE4a.
pub(crate) fn choose_prefetch_level() {
    #[cfg(target_arch = "x86_64")]
    FILLS_L1.store(is_x86_feature_detected!("sse4a"), Relaxed);
}

/// Asks for the cache line at `address`, which need not be valid.
#[inline(always)]
pub(crate) fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and SSE is part of x86-64.
    unsafe {
        match FILLS_L1.load(Relaxed) {
            true => _mm_prefetch::<_MM_HINT_T0>(address.cast()),
            false => _mm_prefetch::<_MM_HINT_T1>(address.cast()),
        }
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let _ = address;
}
