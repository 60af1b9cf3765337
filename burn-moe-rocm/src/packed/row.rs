//! Writing one row of a [`Packing`].

use super::packing::{BLOCK, Packing, quad_mask};

/// A sub-block's codes, four to a word.
pub type Quads = [u32; 8];

/// A row's words, whose fields start as zeros.
pub struct Row<'a> {
    pub packing: &'a Packing,
    pub words: &'a mut [u32],
}

impl Row<'_> {
    /// Writes the low `N` bits of a sub-block's codes as their low part (0) or their high part (1).
    #[inline(always)]
    pub fn codes<const N: usize>(&mut self, part: usize, sub_block: usize, quads: Quads) {
        self.sub_blocks::<N, 1>(part, sub_block)[0] = merged(quads);
    }

    /// [`codes`](Self::codes) for all eight sub-blocks of a block. `quads` gives each one's codes by its index in the
    /// block.
    #[inline(always)]
    pub fn block_codes<const N: usize>(&mut self, part: usize, block: usize, quads: impl Fn(usize) -> Quads) {
        let sub_blocks = self.sub_blocks::<N, BLOCK>(part, block * BLOCK);
        // Written out, so that each sub-block's offset and shift are constants.
        sub_blocks[..4].copy_from_slice(&[merged(quads(0)), merged(quads(1)), merged(quads(2)), merged(quads(3))]);
        sub_blocks[4..].copy_from_slice(&[merged(quads(4)), merged(quads(5)), merged(quads(6)), merged(quads(7))]);
    }

    #[inline(always)]
    fn sub_blocks<const N: usize, const COUNT: usize>(&mut self, part: usize, first: usize) -> &mut [[u32; N]] {
        let start = part * self.packing.sub_blocks() * self.packing.bits[0] + first * N;
        self.words[start..][..COUNT * N].as_chunks_mut().0
    }

    /// Writes a block's entries of the second field, where those have two bytes.
    #[inline(always)]
    pub fn pairs(&mut self, block: usize, bytes: &[u8]) {
        let words: [u32; 4] = bytemuck::pod_read_unaligned(&bytes[..2 * BLOCK]);
        self.words[self.packing.fields[1].start + 4 * block..][..4].copy_from_slice(&words);
    }

    /// Writes an entry of a field, which must fit it.
    #[inline(always)]
    pub fn entry(&mut self, field: usize, index: usize, value: u32) {
        let field = &self.packing.fields[field];
        self.words[field.start + index * field.bytes / 4] |= value << (index * field.bytes % 4 * 8);
    }
}

/// The low `N` bits of a sub-block's codes, as they are stored.
#[inline(always)]
fn merged<const N: usize>(quads: Quads) -> [u32; N] {
    let mut words = [0; N];
    for (index, quad) in quads.into_iter().enumerate() {
        words[index % N] |= (quad & quad_mask(N)) << (N * (index / N));
    }
    words
}

/// 32 bytes as quads, shifted down. The bits above those that [`Row::codes`] takes do not matter.
#[inline(always)]
pub fn quads(bytes: &[u8], shift: usize) -> Quads {
    let mut quads: Quads = bytemuck::pod_read_unaligned(&bytes[..32]);
    for quad in &mut quads {
        *quad >>= shift;
    }
    quads
}
