//! Where a pass's tokens belong in the caches.

use std::collections::BTreeSet;

use burn::tensor::Device;

use crate::cache_layout::{PLACE_COLUMNS, Paging, PassShape};
use crate::error::require;
use crate::extension::CHUNKED_FROM;
use crate::extension::DELTA_CHUNK;
use crate::{Ids, Op, Result};

/// Where a token belongs: the cache slot of its sequence, and its position there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    slot: i32,
    position: i32,
}

impl Place {
    /// In no cache: the token reads and writes nothing, and its result is zeros. For warm-up and padding.
    pub const SCRATCH: Self = Self { slot: -1, position: -1 };

    /// [`SCRATCH`](Self::SCRATCH) for the token at `offset` in a run, so that padding can have the shape of a sequence.
    pub fn scratch(offset: u16) -> Self {
        Self { slot: -1, position: -1 - i32::from(offset) }
    }

    /// A place outside the cache that it is used with acts as [`SCRATCH`](Self::SCRATCH).
    pub fn new(slot: usize, position: usize) -> Self {
        match (slot.try_into(), position.try_into()) {
            (Ok(slot), Ok(position)) => Self { slot, position },
            _ => Self::SCRATCH,
        }
    }
}

/// The pages that hold each sequence's keys and values, in caches of shape `[pages, heads, page_size, width]`.
///
/// Sequences may list the same page, and so share it, as long as none of them writes a row that another reads.
/// Recurrent state is not paged: it stays in the sequence's slot.
#[derive(Clone, Debug)]
pub struct PageTable {
    paging: Paging,
    slots: Vec<Vec<u32>>,
}

impl PageTable {
    /// An empty table, for a pool of `pages` pages of `page_size` tokens and sequences of up to `context` tokens.
    /// The page size must be a power of two.
    pub fn new(pages: usize, page_size: usize, context: usize) -> Result<Self> {
        require!(Op::Places, page_size.is_power_of_two(), "the page size {page_size} is not a power of two");
        let largest = pages.max(page_size).max(context);
        require!(Op::Places, largest <= i32::MAX as usize, "a page table cannot count to {largest}");
        Ok(Self { paging: Paging { pages, page_size, context }, slots: Vec::new() })
    }

    /// The pages of the sequence in `slot`, in the order of its positions.
    pub fn pages(&self, slot: usize) -> &[u32] {
        self.slots.get(slot).map_or(&[], Vec::as_slice)
    }

    /// The pages of the sequence in `slot`, to be changed.
    pub fn pages_mut(&mut self, slot: usize) -> &mut Vec<u32> {
        self.slots.resize_with(self.slots.len().max(slot + 1), Vec::new);
        &mut self.slots[slot]
    }

    /// The pages that hold the first `length` positions of `slot`, checked against the pool.
    fn covering(&self, slot: usize, length: usize) -> Result<&[u32]> {
        let Paging { pages: pool, page_size, context } = self.paging;
        let needed = length.min(context).div_ceil(page_size);
        let pages = self.pages(slot);
        require!(Op::Places, needed <= pages.len(), "slot {slot} has {} pages, but needs {needed}", pages.len());
        let pages = &pages[..needed];
        require!(Op::Places, pages.iter().all(|&page| (page as usize) < pool), "slot {slot} has a page past {pool}");
        Ok(pages)
    }
}

/// The places of a pass's tokens on the host, checked and laid out for the kernels.
#[derive(Clone, Debug)]
pub struct PlaceTable {
    /// As [`PassShape`] describes.
    entries: Vec<i32>,
    shape: PassShape,
}

impl PlaceTable {
    /// One place for each token. The tokens of a slot must stand together, in order and without gaps.
    ///
    /// Without a page table, the keys and values of slot `n` are all in entry `n` of a cache's first axis.
    pub fn new(places: &[Place], page_table: Option<&PageTable>) -> Result<Self> {
        let follows = |a: &Place, b: &Place| {
            a.slot == b.slot && a.position.checked_add(if a.slot < 0 { -1 } else { 1 }) == Some(b.position)
        };
        let shape = PassShape {
            tokens: places.len(),
            runs: places.chunk_by(follows).count(),
            chunks: places.chunk_by(follows).map(|run| run.len().div_ceil(DELTA_CHUNK)).sum(),
            longest: places.chunk_by(follows).map(<[Place]>::len).max().unwrap_or(0),
            tentative: false,
            paging: page_table.map(|table| table.paging),
        };
        let (mut rows, mut runs, mut chunks, mut pages) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        let mut slots = BTreeSet::new();
        let mut first = 0;
        for run in places.chunk_by(follows) {
            let Place { slot, position } = run[0];
            let length = run.len() as i32;
            let is_first = slot < 0 || slots.insert(slot);
            require!(Op::Places, is_first, "the tokens of slot {slot} are not together and in order");
            // An unpaged sequence has one page, whose number is the slot in its first token's own row.
            let mut first_page = first * PLACE_COLUMNS as i32;
            if let Some(table) = page_table.filter(|_| slot >= 0) {
                first_page = (shape.first_page() + pages.len()) as i32;
                let own = table.covering(slot as usize, position as usize + run.len())?;
                pages.extend(own.iter().map(|page| page.cast_signed()));
            }
            for (place, offset) in run.iter().zip(0..) {
                rows.extend([slot, place.position, offset, length, first_page, length]);
            }
            runs.push(first);
            chunks.extend((first..first + length).step_by(DELTA_CHUNK));
            first += length;
        }
        Ok(Self { entries: [rows, runs, chunks, pages].concat(), shape })
    }

    /// Makes the pass *tentative*: [`Ops::gated_delta_net`](crate::Ops::gated_delta_net) then keeps only the first
    /// `kept[r]` tokens of run `r` in its state. A run that keeps none gives all its results and changes nothing, and
    /// one that keeps some gives only theirs. So the same inputs can be tried first, and kept in part afterwards.
    ///
    /// # Errors
    ///
    /// Unless there is a count for each run, within its length, and no run is over [`Places::LONGEST_TENTATIVE`].
    pub fn keeping(mut self, kept: &[usize]) -> Result<Self> {
        let PassShape { runs, longest, .. } = self.shape;
        require!(Op::Places, kept.len() == runs, "there are {runs} runs, but {} counts to keep", kept.len());
        require!(Op::Places, longest <= Places::LONGEST_TENTATIVE, "a run of {longest} tokens is too long to try");
        for (run, &kept) in kept.iter().enumerate() {
            let first = self.entries[self.shape.first_run() + run] as usize;
            let length = self.entries[PLACE_COLUMNS * first + 3] as usize;
            require!(Op::Places, kept <= length, "a run of {length} tokens cannot keep {kept}");
            (first..first + length).for_each(|token| self.entries[PLACE_COLUMNS * token + 5] = kept as i32);
        }
        self.shape.tentative = true;
        Ok(self)
    }

    /// Uploads the table, with room for the pages of any other of its shape.
    pub fn upload(&self, device: &Device) -> Places {
        let most_pages = self.shape.paging.map_or(0, |paging| paging.context.div_ceil(paging.page_size));
        let mut entries = self.entries.clone();
        entries.resize(self.shape.first_page() + self.shape.runs * most_pages, 0);
        Places { table: Ids::new(&entries, device), shape: self.shape }
    }
}

/// The places of a pass's tokens. They live on the device, so a captured pass can be replayed with others.
#[derive(Debug)]
pub struct Places {
    /// As [`PassShape`] describes.
    pub(crate) table: Ids,
    pub(crate) shape: PassShape,
}

impl Places {
    /// The most tokens in a run of a [tentative](PlaceTable::keeping) pass.
    pub const LONGEST_TENTATIVE: usize = 8;

    /// Whether the pass is [tentative](PlaceTable::keeping).
    pub fn is_tentative(&self) -> bool {
        self.shape.tentative
    }

    /// What the choice of kernels depends on, in classes: the tokens, the longest run and the mean run.
    #[doc(hidden)]
    pub fn size_classes(&self) -> [usize; 3] {
        let PassShape { tokens, runs, longest, .. } = self.shape;
        let longest = longest.min(Self::LONGEST_TENTATIVE + 1).next_power_of_two();
        [crate::size_class(tokens), longest, usize::from(tokens >= CHUNKED_FROM * runs)]
    }

    /// Uploads one place for each token, for caches without pages: see [`PlaceTable::new`].
    pub fn new(places: &[Place], device: &Device) -> Result<Self> {
        Ok(PlaceTable::new(places, None)?.upload(device))
    }

    /// Replaces the places, as [`Ids::overwrite`] does. The new ones must be as many and in as many
    /// sequences, which holds for any two decode steps of one size.
    pub fn overwrite(&mut self, places: &[Place]) -> Result<()> {
        self.overwrite_with(&PlaceTable::new(places, None)?)
    }

    /// [`overwrite`](Self::overwrite), with places that may be paged. Only the pages in use are uploaded.
    pub fn overwrite_with(&mut self, table: &PlaceTable) -> Result<()> {
        let shape = table.shape;
        // Kernels are compiled for the longest run that was first uploaded.
        let fits = PassShape { longest: shape.longest.max(self.shape.longest), ..shape } == self.shape;
        require!(Op::Places, fits, "places of {shape:?} cannot replace those of {:?}", self.shape);
        self.table.overwrite_start(Ids::new(&table.entries, &self.table.tensor().device()).tensor())
    }

    pub(crate) fn check(&self, op: Op, tokens: usize) -> Result<()> {
        require!(op, self.shape.tokens == tokens, "there are {tokens} tokens, but {} places", self.shape.tokens);
        Ok(())
    }
}
