//! The prefetch instruction, and the level of the cache that it fills.
//!
//! Prefetches go into L2, except on Zen 5. Into L1, Zen 5 decodes up to 9% faster, and Zen 4 a fifth slower.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::{__cpuid, _MM_HINT_T0, _MM_HINT_T1, _mm_prefetch};
#[cfg(target_arch = "x86_64")]
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// A plain flag, since detecting a feature may call a function, and a call would spill a kernel's registers.
#[cfg(target_arch = "x86_64")]
static IS_ZEN_5: AtomicBool = AtomicBool::new(false);

pub(crate) fn choose_prefetch_level() {
    #[cfg(target_arch = "x86_64")]
    IS_ZEN_5.store(is_zen_5(__cpuid(1).eax), Relaxed);
}

/// Zen 5 is family 0x1A, which a `signature` gives as a base of 0xF and an extension of 0xB. Intel has no such family.
#[cfg(target_arch = "x86_64")]
fn is_zen_5(signature: u32) -> bool {
    let (base, extension) = (signature >> 8 & 0xf, signature >> 20 & 0xff);
    (base, extension) == (0xf, 0xb)
}

/// Asks for the cache line at `address`, which need not be valid.
#[inline(always)]
pub(crate) fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and SSE is part of x86-64.
    unsafe {
        match IS_ZEN_5.load(Relaxed) {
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

/// Asks for several cache lines in a row. Calling `prefetch` for each would load and test the flag again each time.
#[inline(always)]
pub(crate) fn prefetch_each(addresses: impl IntoIterator<Item = *const u8>) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: as in `prefetch`, and a `nop` does nothing.
    unsafe {
        if IS_ZEN_5.load(Relaxed) {
            for address in addresses {
                _mm_prefetch::<_MM_HINT_T0>(address.cast());
                // Zen 5 seems to drop prefetches that come back to back: it then reads Q8_0 weights a quarter slower.
                std::arch::asm!(".rept 8", "nop", ".endr", options(nomem, nostack, preserves_flags));
            }
        } else {
            for address in addresses {
                _mm_prefetch::<_MM_HINT_T1>(address.cast());
            }
        }
    }
    #[cfg(not(target_arch = "x86_64"))]
    addresses.into_iter().for_each(prefetch);
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use super::is_zen_5;

    #[test]
    fn only_zen_5_is_taken_for_it() {
        let (turin, granite_ridge) = (0x00b0_0f21, 0x00b4_0f40);
        assert!(is_zen_5(turin) && is_zen_5(granite_ridge));
        let (rome, milan, genoa, sapphire_rapids) = (0x0083_0f10, 0x00a0_0f11, 0x00a1_0f11, 0x0008_06f8);
        assert_eq!([rome, milan, genoa, sapphire_rapids].map(is_zen_5), [false; 4]);
    }
}
