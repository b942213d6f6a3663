//! The paged KV cache's layout, and its keys and values seen as slabs.

use crate::ahead::Ahead;
use crate::pool::Disjoint;
use crate::rows::WIDTH;
use crate::simd::{Simd, from_fn};
use crate::tile::{STEP, Slab};
use tailrace_backend::{BLOCK_TOKENS, Heads};

/// A head's dimensions are padded to whole groups of this many, the widest vector.
pub(super) const GROUP: usize = 16;
const BLOCKS_PER_SLAB: usize = WIDTH / BLOCK_TOKENS;
const F16_MAX: f32 = 65504.0;
/// Memory is touched a shelf at a time, so a shelf has fewer blocks if it would be larger than this.
const MAX_SHELF_BYTES: usize = 64 << 20;
const MAX_SHELF_BLOCKS: usize = 64;

/// Where things are in the cache, counted in f16 values.
///
/// Blocks with neighbouring numbers share a shelf, which is `[layer, kv_head, block % 4, block / 4]`.
/// A sequence mostly gets such blocks, and a head then reads its past as four long streams. Each
/// entry is keys `[dim, slot]`, after RoPE, then values `[dim / 16, slot, dim % 16]`.
#[derive(Clone, Copy)]
pub(super) struct Layout {
    pub padded_dim: usize,
    kv_heads: usize,
    pub block_len: usize,
    /// The number of blocks on a shelf is a power of two, and at least 4.
    pub shelf_blocks: usize,
}

impl Layout {
    pub fn new(heads: Heads, layers: usize) -> Self {
        let padded_dim = heads.dim.next_multiple_of(GROUP);
        let block_len = layers * heads.kv * 2 * padded_dim * BLOCK_TOKENS;
        let fitting = (MAX_SHELF_BYTES / (block_len * size_of::<u16>())).clamp(BLOCKS_PER_SLAB, MAX_SHELF_BLOCKS);
        Self { padded_dim, kv_heads: heads.kv, block_len, shelf_blocks: 1 << fitting.ilog2() }
    }

    /// The size of one head's keys in one block, and also of its values.
    #[inline(always)]
    fn keys_len(self) -> usize {
        self.padded_dim * BLOCK_TOKENS
    }

    #[inline(always)]
    pub fn head_offset(self, layer: usize, kv_head: usize) -> usize {
        (layer * self.kv_heads + kv_head) * self.shelf_blocks * 2 * self.keys_len()
    }

    /// Returns the distance from a head's offset to its entry in this block.
    #[inline(always)]
    pub fn block_offset(self, block: u32) -> usize {
        let within = block as usize & (self.shelf_blocks - 1);
        let shelf_index = within % BLOCKS_PER_SLAB * (self.shelf_blocks / BLOCKS_PER_SLAB) + within / BLOCKS_PER_SLAB;
        (block as usize - within) * self.block_len + shelf_index * 2 * self.keys_len()
    }

    /// Stores one token's key and value, each `padded_dim` long, in the entry that starts at `entry`.
    ///
    /// Key and value both saturate. A value that is not finite fails its request by making the key NaN. It cannot
    /// stay NaN itself, because the block's next owner multiplies the slots past its end by zero.
    ///
    /// # Safety
    /// No other task touches that entry.
    #[inline(always)]
    pub unsafe fn store<S: Simd>(
        self,
        s: S,
        cache: &Disjoint<u16>,
        entry: usize,
        slot: usize,
        key: &[f32],
        value: &[f32],
    ) {
        // SAFETY: passed on to the caller.
        let (keys, values) = unsafe { cache.slice(entry..entry + 2 * self.keys_len()) }.split_at_mut(self.keys_len());
        let (low, high) = (s.splat(-F16_MAX), s.splat(F16_MAX));
        for dim in (0..self.padded_dim).step_by(S::LANES) {
            let mut halves = [0; GROUP];
            let key = s.mul_add(s.read(value, dim), s.splat(0.0), s.read(key, dim));
            let target = &mut values[(dim / GROUP * BLOCK_TOKENS + slot) * GROUP + dim % GROUP..][..S::LANES];
            // SAFETY: both have room for a vector.
            unsafe {
                s.store_f16(halves.as_mut_ptr(), s.min(high, s.max(low, key)));
                s.store_f16(target.as_mut_ptr(), s.min(s.max(s.read(value, dim), low), high));
            }
            for (lane, &half) in halves[..S::LANES].iter().enumerate() {
                keys[(dim + lane) * BLOCK_TOKENS + slot] = half;
            }
        }
    }
}

/// The past of one sequence, for one KV head of one layer. It is read in tiles of 64 positions.
#[derive(Clone, Copy)]
pub(super) struct Past<'a> {
    pub layout: Layout,
    /// The cache from this head's entry in block 0 onwards.
    pub cache: &'a [u16],
    pub blocks: &'a [u32],
}

impl<'a> Past<'a> {
    /// The keys or values of a tile's blocks. Past the end, the last block stands in.
    #[inline(always)]
    fn tile(self, tile: usize, offset: usize) -> [&'a [u16]; BLOCKS_PER_SLAB] {
        from_fn(
            #[inline(always)]
            |i| {
                let block = self.blocks[(tile * BLOCKS_PER_SLAB + i).min(self.blocks.len() - 1)];
                &self.cache[self.layout.block_offset(block) + offset..][..self.layout.keys_len()]
            },
        )
    }

    /// Returns a tile's keys as a slab: one strip of dimensions is its depth, and positions are its columns.
    #[inline(always)]
    pub fn keys(self, tile: usize, strip: usize) -> Keys<'a> {
        let steps = (self.layout.padded_dim - strip * WIDTH).min(WIDTH) / STEP;
        let blocks = self.tile(tile, 0);
        Keys { blocks: from_fn(|i| &blocks[i][strip * WIDTH * BLOCK_TOKENS..]), steps }
    }

    /// Returns a tile's values as a slab: the first `positions` are its depth, and one strip of dimensions its columns.
    #[inline(always)]
    pub fn values(self, tile: usize, strip: usize, positions: usize) -> Values<'a> {
        let last_group = self.layout.padded_dim / GROUP - 1;
        Values {
            blocks: self.tile(tile, self.layout.keys_len()),
            groups: from_fn(|i| (strip * WIDTH / GROUP + i).min(last_group) * GROUP * BLOCK_TOKENS),
            steps: positions.min(WIDTH).div_ceil(STEP),
        }
    }

    /// Returns the prefetch of one of `parts` equal parts of a tile's entries, keys and values alike.
    #[inline(always)]
    pub fn ahead(self, tile: usize, part: usize, parts: usize) -> Ahead {
        if tile * BLOCKS_PER_SLAB >= self.blocks.len() {
            return Ahead::NOTHING;
        }
        let len = (2 * size_of::<u16>() * self.layout.keys_len()) as u32 / parts as u32;
        let entries = self.tile(tile, 0);
        let runs = from_fn(|i| entries[i].as_ptr().cast::<u8>().wrapping_add(part * len as usize));
        Ahead::new(runs, len as usize)
    }
}

#[derive(Clone, Copy)]
pub(super) struct Keys<'a> {
    blocks: [&'a [u16]; BLOCKS_PER_SLAB],
    steps: usize,
}

impl Slab for Keys<'_> {
    #[inline(always)]
    fn steps(&self) -> usize {
        self.steps
    }

    #[inline(always)]
    unsafe fn load<S: Simd>(&self, s: S, step: usize, offset: usize, column: usize) -> S::Floats {
        let block = self.blocks[column / BLOCK_TOKENS % BLOCKS_PER_SLAB];
        // SAFETY: each block holds `steps` steps of dimensions.
        unsafe { s.load_f16(block.as_ptr().add((step * STEP + offset) * BLOCK_TOKENS + column % BLOCK_TOKENS)) }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Values<'a> {
    blocks: [&'a [u16]; BLOCKS_PER_SLAB],
    /// Where each 16 columns start in a block. Past the head's end, its last group stands in.
    groups: [usize; WIDTH / GROUP],
    steps: usize,
}

impl Slab for Values<'_> {
    #[inline(always)]
    fn steps(&self) -> usize {
        self.steps
    }

    #[inline(always)]
    unsafe fn load<S: Simd>(&self, s: S, step: usize, offset: usize, column: usize) -> S::Floats {
        let block = self.blocks[step * STEP / BLOCK_TOKENS % BLOCKS_PER_SLAB];
        let slot = step * STEP % BLOCK_TOKENS + offset;
        let group = self.groups[column / GROUP % (WIDTH / GROUP)];
        // SAFETY: every group lies inside each block.
        unsafe { s.load_f16(block.as_ptr().add(group + slot * GROUP + column % GROUP)) }
    }
}
