//! Which sequence or cached prefix has each page of keys and values, and each slot of recurrent state.
//!
//! Only a running sequence writes, and only past the tokens that any prefix lists. So whole pages are shared as they
//! are, and a sequence that goes on from inside a page gets a copy of that one.

use std::collections::BTreeSet;

use burn_moe_common::StateSize;
use burn_moe_rocm::PageTable;

use super::prefixes::{Keep, Match, Prefix, best_match};
use crate::Result;
use crate::session::CacheCopy;

/// Prefixes that are kept for each sequence that can run. More would slow the search, and touch more of a host's memory.
const PREFIXES_PER_SEQUENCE: usize = 8;

/// How many hold a page.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Holders {
    running: u32,
    prefixes: u32,
}

pub struct Pool {
    pub table: PageTable,
    /// What must be copied before the next pass.
    pub copies: Vec<CacheCopy>,
    page_size: usize,
    is_recurrent: bool,
    holders: Vec<Holders>,
    /// The lowest are taken first, so that memory which is not needed stays untouched.
    free_pages: BTreeSet<u32>,
    free_slots: BTreeSet<usize>,
    /// The pages that no running sequence holds, which are free or can be evicted.
    available: usize,
    /// The least recently used first.
    prefixes: Vec<Prefix>,
    most_prefixes: usize,
    /// The most pages that only prefixes may hold, unless the last sequence to end had more.
    most_idle_pages: usize,
}

impl Pool {
    pub fn new(size: &StateSize, is_recurrent: bool, reuse_prefixes: bool, most_idle_pages: usize) -> Result<Self> {
        Ok(Self {
            table: PageTable::new(size.pages, size.page_size, size.context).map_err(burn_moe_common::Error::from)?,
            copies: Vec::new(),
            page_size: size.page_size,
            is_recurrent,
            holders: vec![Holders::default(); size.pages],
            free_pages: (0..size.pages as u32).collect(),
            free_slots: (0..size.slots).collect(),
            available: size.pages,
            prefixes: Vec::new(),
            most_idle_pages,
            most_prefixes: if reuse_prefixes { PREFIXES_PER_SEQUENCE * size.sequences } else { 0 },
        })
    }

    pub fn reuses_prefixes(&self) -> bool {
        self.most_prefixes > 0
    }

    /// Whether a prefix needs a recurrent state that was saved at its end.
    pub fn saves_states(&self) -> bool {
        self.is_recurrent && self.reuses_prefixes()
    }

    pub fn find(&self, salt: &str, ids: &[u32]) -> Match {
        best_match(&self.prefixes, salt, ids)
    }

    /// Gives a slot, and pages for `length` tokens, to a sequence that starts with what was just `found`. `None`, with
    /// nothing changed, if running sequences hold too many pages. Fewer sequences must be running than there are slots.
    pub fn admit(&mut self, found: Match, length: usize) -> Option<usize> {
        let matched =
            found.prefix.map_or(&[][..], |at| &self.prefixes[at].pages[..self.pages_for(found.length)]).to_vec();
        let whole = found.length / self.page_size;
        let idle = matched.iter().filter(|&&page| self.holders[page as usize].running == 0).count();
        if self.available - idle < self.pages_for(length) - whole {
            return None;
        }
        matched.iter().for_each(|&page| self.count(page, |holders| holders.running += 1));
        let prefix = found.prefix.map(|at| self.touch(at));
        let slot = self.slot_after(prefix);
        *self.table.pages_mut(slot) = matched[..whole].to_vec();
        self.reserve(slot, length);
        if let Some(&partial) = matched.get(whole) {
            let to = self.table.pages(slot)[whole] as usize;
            self.copies.push(CacheCopy::Page { from: partial as usize, to, tokens: found.length % self.page_size });
            self.count(partial, |holders| holders.running -= 1);
        }
        Some(slot)
    }

    /// A slot that holds the recurrent state of this prefix, which is the most recently used, if there is one.
    fn slot_after(&mut self, prefix: Option<usize>) -> usize {
        let Some((at, (saved, keep))) = prefix.and_then(|at| Some((at, self.prefixes[at].state?))) else {
            return self.take_slot().expect("a slot that no sequence runs in is free or can be evicted");
        };
        let is_alone = self.free_slots.is_empty() && self.prefixes.len() == 1;
        if keep == Keep::Spare || is_alone {
            self.evict(at);
            self.free_slots.remove(&saved);
            return saved;
        }
        let slot = self.take_slot().expect("another prefix can be evicted");
        self.copies.push(CacheCopy::Slot { from: saved, to: slot });
        slot
    }

    /// Whether running sequences leave enough pages for each of these slots to reach its length.
    pub fn has_room(&self, lengths: impl Iterator<Item = (usize, usize)>) -> bool {
        let missing = lengths.map(|(slot, length)| self.pages_for(length).saturating_sub(self.table.pages(slot).len()));
        missing.sum::<usize>() <= self.available
    }

    /// Gives the sequence in `slot` pages for `length` tokens, evicting prefixes if it must. There must be
    /// [room](Self::has_room).
    pub fn reserve(&mut self, slot: usize, length: usize) {
        while self.table.pages(slot).len() < self.pages_for(length) {
            let Some(&page) = self.free_pages.first() else {
                self.evict_a_page();
                continue;
            };
            self.count(page, |holders| holders.running += 1);
            self.table.pages_mut(slot).push(page);
        }
    }

    /// Keeps `ids`, which the running sequence in `slot` has just been fed, as a prefix. A recurrent state is copied.
    pub fn save(&mut self, slot: usize, salt: &str, ids: &[u32], keep: Keep) {
        if !self.is_recurrent {
            if self.is_new(salt, ids, keep) {
                self.insert(slot, salt, ids, None);
            }
        } else if let Some(copy) = self.fork(slot, salt, ids, keep) {
            self.keep_fork(copy, salt, ids, keep);
        }
    }

    /// Copies the recurrent state in `slot` to another slot, which also lists the same pages, to become the prefix `ids`.
    /// `None` if there is such a prefix, or no slot.
    pub fn fork(&mut self, slot: usize, salt: &str, ids: &[u32], keep: Keep) -> Option<usize> {
        let to = self.is_new(salt, ids, keep).then(|| self.take_slot())??;
        self.copies.push(CacheCopy::Slot { from: slot, to });
        *self.table.pages_mut(to) = self.table.pages(slot).to_vec();
        Some(to)
    }

    /// Makes a prefix of a [`fork`](Self::fork) that has been fed all of `ids`.
    pub fn keep_fork(&mut self, fork: usize, salt: &str, ids: &[u32], keep: Keep) {
        self.insert(fork, salt, ids, Some((fork, keep)));
        self.table.pages_mut(fork).clear();
    }

    /// Frees a sequence's slot and pages. `ids` are the tokens that they hold, which are kept as a prefix.
    pub fn release(&mut self, slot: usize, salt: &str, ids: &[u32]) {
        let is_kept = self.is_new(salt, ids, Keep::Spare);
        if is_kept {
            self.insert(slot, salt, ids, self.is_recurrent.then_some((slot, Keep::Spare)));
        }
        if !(is_kept && self.is_recurrent) {
            self.free_slots.insert(slot);
        }
        let pages = std::mem::take(self.table.pages_mut(slot));
        pages.iter().for_each(|&page| self.count(page, |holders| holders.running -= 1));
        // One more is for a state that was saved inside a page which has been copied since.
        while self.available - self.free_pages.len() > self.most_idle_pages.max(pages.len() + 1) {
            self.evict_a_page();
        }
    }

    /// Evicts the prefixes that share a page with the sequence in `slot`, or all if there is none.
    pub fn distrust(&mut self, slot: Option<usize>) {
        for at in (0..self.prefixes.len()).rev() {
            // Those that share any page share the first.
            if slot.is_none_or(|slot| self.prefixes[at].pages.first() == self.table.pages(slot).first()) {
                self.evict(at);
            }
        }
    }

    fn pages_for(&self, tokens: usize) -> usize {
        tokens.div_ceil(self.page_size)
    }

    /// Changes who holds a page.
    fn count(&mut self, page: u32, change: impl FnOnce(&mut Holders)) {
        let holders = &mut self.holders[page as usize];
        self.available -= usize::from(holders.running == 0);
        change(holders);
        self.available += usize::from(holders.running == 0);
        if *holders == Holders::default() {
            self.free_pages.insert(page);
        } else {
            self.free_pages.remove(&page);
        }
    }

    /// Makes a prefix the most recently used, and returns its new index.
    fn touch(&mut self, at: usize) -> usize {
        self.prefixes[at..].rotate_left(1);
        self.prefixes.len() - 1
    }

    /// Whether `ids` are worth a prefix of their own. One that has them already counts as used, and as worth `keep`.
    fn is_new(&mut self, salt: &str, ids: &[u32], keep: Keep) -> bool {
        let found = self.find(salt, ids);
        let Some(at) = found.prefix.filter(|_| found.length == ids.len()) else {
            return self.reuses_prefixes() && !ids.is_empty();
        };
        if let Some((_, known @ Keep::Spare)) = &mut self.prefixes[at].state {
            *known = keep;
        }
        self.touch(at);
        false
    }

    fn insert(&mut self, slot: usize, salt: &str, ids: &[u32], state: Option<(usize, Keep)>) {
        let pages = self.table.pages(slot)[..self.pages_for(ids.len())].to_vec();
        pages.iter().for_each(|&page| self.count(page, |holders| holders.prefixes += 1));
        for at in (0..self.prefixes.len()).rev() {
            let earlier = &mut self.prefixes[at];
            if earlier.salt == salt && ids.starts_with(&earlier.ids) {
                match (&mut earlier.state, state) {
                    (None, _) => self.evict(at),
                    (Some((_, keep @ Keep::Turn)), Some((_, Keep::Turn))) => *keep = Keep::Spare,
                    _ => (),
                }
            }
        }
        self.prefixes.push(Prefix { salt: salt.to_owned(), ids: ids.to_vec(), pages, state });
        if self.prefixes.len() > self.most_prefixes {
            self.evict(0);
        }
    }

    /// A free slot, or that of the saved state that is worth least.
    fn take_slot(&mut self) -> Option<usize> {
        if self.free_slots.is_empty() && self.is_recurrent && !self.prefixes.is_empty() {
            let is_spare = |prefix: &Prefix| matches!(prefix.state, Some((_, Keep::Spare)));
            // A recent spare state, such as that of a tool loop, is still worth more than an old conversation's.
            let older = &self.prefixes[..self.prefixes.len().div_ceil(2)];
            self.evict(older.iter().position(is_spare).unwrap_or(0));
        }
        self.free_slots.pop_first()
    }

    /// Takes the last page from the oldest prefix that has one which no running sequence holds.
    fn evict_a_page(&mut self) {
        // A sequence that holds a page holds all before it, so only the last need be looked at.
        let is_idle =
            |prefix: &Prefix| prefix.pages.last().is_some_and(|&page| self.holders[page as usize].running == 0);
        let at = self.prefixes.iter().position(is_idle).expect("an available page is free, or a prefix has it");
        let prefix = &mut self.prefixes[at];
        if prefix.state.is_some() || prefix.pages.len() == 1 {
            return self.evict(at);
        }
        let page = prefix.pages.remove(prefix.pages.len() - 1);
        prefix.ids.truncate(prefix.pages.len() * self.page_size);
        self.count(page, |holders| holders.prefixes -= 1);
    }

    fn evict(&mut self, at: usize) {
        let prefix = self.prefixes.remove(at);
        prefix.pages.iter().for_each(|&page| self.count(page, |holders| holders.prefixes -= 1));
        self.free_slots.extend(prefix.state.map(|(slot, _)| slot));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// 100 pages of 4 tokens, for 2 sequences and 2 saved states.
    fn pool(is_recurrent: bool, most_idle_pages: usize) -> Pool {
        let mut size = StateSize::unpaged(2, 400, None);
        (size.slots, size.pages, size.page_size) = (4, 100, 4);
        Pool::new(&size, is_recurrent, true, most_idle_pages).unwrap()
    }

    /// Runs a prompt, saves its state, and returns the tokens of it that were cached.
    fn run(pool: &mut Pool, ids: &[u32], keep: Keep) -> usize {
        let found = pool.find("", ids);
        let slot = pool.admit(found, ids.len()).unwrap();
        pool.save(slot, "", ids, keep);
        pool.release(slot, "", &[]);
        found.length
    }

    #[test]
    fn tool_loops_displace_the_states_of_old_conversations() {
        let mut pool = pool(true, usize::MAX);
        (10..20).for_each(|id| _ = run(&mut pool, &[id; 5], Keep::Turn));
        let turns = [5, 9, 13].map(|length| [1, 2].map(|agent| run(&mut pool, &vec![agent; length], Keep::Spare)));
        assert_eq!(turns, [[0, 0], [5, 5], [9, 9]]);
    }

    #[test]
    fn idle_prefixes_keep_to_their_pages_but_the_last_stays_whole() {
        let mut pool = pool(false, 6);
        (0..10).for_each(|id| _ = run(&mut pool, &[id; 8], Keep::Spare));
        assert_eq!(pool.free_pages.len(), 94);
        assert_eq!([6, 7, 9].map(|id| pool.find("", &[id; 8]).length), [0, 8, 8]);
        run(&mut pool, &[11; 60], Keep::Spare);
        assert_eq!(pool.find("", &[11; 60]).length, 60);
    }
}
