//! The codes of IQ1, IQ2 and IQ3, which index a *grid*: a fixed codebook of runs of four or eight levels.
//!
//! A sub-block stores a byte of each index, in one or two words, and then perhaps a word of signs: that of quad `q`'s
//! byte `b` is bit `8b + q`. The indices' high bits are in the row's third field. Looking them up *widens* the
//! sub-block to plain 8-bit codes, which every device then reads as it does those of Q8_0.

use super::packing::quad_mask;
use super::row::Quads;

/// The grids are constants of GGML's formats. `tools/make_grids.py` takes them from llama.cpp's gguf package (MIT
/// licence, copyright the ggml authors).
static ALL: &[[u8; 4]] = include_bytes!("grids.bin").as_chunks().0;

/// The code of a level of zero. Levels are from −62 to 62.
pub const ZERO: u8 = 64;
pub const LARGEST_CODE: u8 = 126;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Grid {
    /// Its first word among all grids.
    start: usize,
    /// Quads in an entry: 1 or 2.
    pub quads: usize,
    /// The bits of an index above its first eight.
    pub high_bits: usize,
    /// Whether each level has a sign. If not, a bit above each index lowers the entry's levels by 2.
    pub has_signs: bool,
}

impl Grid {
    pub const IQ2_XXS: Self = Self { start: 0, quads: 2, high_bits: 0, has_signs: true };
    pub const IQ2_XS: Self = Self::IQ2_XXS.then(2, 1, true);
    pub const IQ2_S: Self = Self::IQ2_XS.then(2, 2, true);
    pub const IQ3_XXS: Self = Self::IQ2_S.then(1, 0, true);
    pub const IQ3_S: Self = Self::IQ3_XXS.then(1, 1, true);
    pub const IQ1: Self = Self::IQ3_S.then(2, 3, false);

    const fn then(self, quads: usize, high_bits: usize, has_signs: bool) -> Self {
        Self { start: self.start + self.words(), quads, high_bits, has_signs }
    }

    /// The size of the grid.
    pub const fn words(self) -> usize {
        self.quads << (8 + self.high_bits)
    }

    #[inline(always)]
    pub fn table(self) -> &'static [[u8; 4]] {
        &ALL[self.start..][..self.words()]
    }

    /// Indices in a sub-block.
    pub const fn indices(self) -> usize {
        8 / self.quads
    }

    /// The bits that each index takes in the third field.
    pub const fn stride(self) -> usize {
        self.high_bits + !self.has_signs as usize
    }

    /// A sub-block's words, divided as [`Packing::bits`](super::Packing::bits) divides them.
    pub const fn bits(self) -> [usize; 2] {
        match self.indices() / 4 + self.has_signs as usize {
            3 => [2, 1],
            words => [words, 0],
        }
    }

    /// The 8-bit codes of a sub-block with these `words`, whose bits of the third field are the low ones of `high`.
    #[inline(always)]
    pub fn widen(self, words: [u32; 3], high: u32) -> Quads {
        let table = self.table();
        let mut quads = [0; 8];
        for (q, quad) in quads.iter_mut().enumerate() {
            let entry = q / self.quads;
            let own = high >> (entry * self.stride());
            let index = words[entry / 4] >> (entry % 4 * 8) & 255 | (own & ((1 << self.high_bits) - 1)) << 8;
            *quad = u32::from_le_bytes(table[index as usize * self.quads + q % self.quads]);
            if !self.has_signs {
                *quad -= (own >> self.high_bits & 1) * (2 * quad_mask(1));
            }
        }
        if self.has_signs {
            for (q, quad) in quads.iter_mut().enumerate() {
                // 128 less a code is the code of the opposite level.
                let signs = words[self.indices() / 4] >> q & quad_mask(1);
                *quad = (*quad ^ ((signs << 7) - signs)) + signs;
            }
        }
        quads
    }
}
