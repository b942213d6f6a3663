//! Large buffers, mapped straight from the system: zeroed, resident only once touched, and on huge
//! pages where there are any, since streaming weights through small pages thrashes the TLB.

use std::ops::{Deref, DerefMut};
use std::slice;
use std::sync::Arc;

use memmap2::{MmapOptions, MmapRaw};

use crate::Error;

const HUGE_PAGE: usize = 2 << 20;
const ARENA_CHUNK: usize = 256 << 20;
const CACHE_LINE: usize = 64;

/// Sole access to a part of a mapping. It starts on a cache line.
pub(crate) struct Region {
    mapping: Arc<MmapRaw>,
    offset: usize,
    len: usize,
}

impl Region {
    pub fn zeroed(len: usize) -> Result<Self, Error> {
        let mapping = MmapOptions::new().len(len.saturating_add(HUGE_PAGE)).no_reserve_swap().map_anon();
        let mapping = MmapRaw::from(mapping.map_err(|cause| Error::Memory { bytes: len, cause })?);
        #[cfg(target_os = "linux")]
        let _ = mapping.advise(memmap2::Advice::HugePage);
        let offset = mapping.as_ptr().align_offset(HUGE_PAGE);
        Ok(Self { mapping: Arc::new(mapping), offset, len })
    }

    pub fn as_halves_mut(&mut self) -> &mut [u16] {
        // SAFETY: the region is aligned, and any two bytes are a `u16`.
        unsafe { slice::from_raw_parts_mut(self.as_mut_ptr().cast(), self.len / 2) }
    }
}

impl Deref for Region {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the range lies inside the live mapping, and no other region covers it.
        unsafe { slice::from_raw_parts(self.mapping.as_ptr().add(self.offset), self.len) }
    }
}

impl DerefMut for Region {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`.
        unsafe { slice::from_raw_parts_mut(self.mapping.as_mut_ptr().add(self.offset), self.len) }
    }
}

/// Lays regions end to end, so that matrices smaller than a huge page can share one.
#[derive(Default)]
pub(crate) struct Arena {
    spare: Option<Region>,
}

impl Arena {
    pub fn take(&mut self, len: usize) -> Result<Region, Error> {
        let padded = len.next_multiple_of(CACHE_LINE);
        let whole = match self.spare.take() {
            Some(spare) if spare.len >= padded => spare,
            _ => Region::zeroed(padded.max(ARENA_CHUNK))?,
        };
        let mapping = Arc::clone(&whole.mapping);
        self.spare = Some(Region { mapping, offset: whole.offset + padded, len: whole.len - padded });
        Ok(Region { len, ..whole })
    }
}
