//! A chunk's queries for one key head.

use cubecl::prelude::*;

use super::Plan;
use crate::gpu::attention::attend::Heads;
use crate::gpu::cores::{SIDE, fragment};
use crate::gpu::launch::CHUNK;

/// They are numbered `[token, head]`. Numbers past the last repeat it.
#[derive(CubeType)]
pub struct Queries {
    pub first_token: usize,
    /// Tokens in the chunk.
    pub count: usize,
    pub key_head: usize,
    #[cube(comptime)]
    pub heads: Heads,
}

#[cube]
impl Queries {
    pub fn token(&self, query: usize) -> usize {
        self.first_token + min(query / comptime!(self.heads.sharing()), self.count - 1)
    }

    /// Its row in `[tokens, heads]`.
    pub fn row(&self, query: usize) -> usize {
        let sharing = comptime!(self.heads.sharing());
        self.token(query) * comptime!(self.heads.queries) + self.key_head * sharing + query % sharing
    }
}

/// Loads this plane's `share` of the fragment of queries from `first` on. The planes that share a query take its
/// fragments in turn.
#[cube]
pub fn load_queries<F: Float>(
    q: &[Vector<F, Const<2>>],
    queries: &Queries,
    first: usize,
    share: usize,
    words: &mut Array<u32>,
    #[comptime] plan: Plan,
) {
    let cores = comptime!(plan.cores);
    #[unroll]
    for row in 0..comptime!(cores.rows()) {
        let own =
            queries.row(first + fragment::row(row, cores)) * comptime!(plan.heads.key_chunks * CHUNK) + share * SIDE;
        #[unroll]
        for i in 0..comptime!(plan.key_fragments() * cores.run()) {
            let (nth, word) = (comptime!(i / cores.run()), comptime!(i % cores.run()));
            let at = (own + fragment::column(word, cores)) / 2 + comptime!(nth * plan.shares * SIDE / 2);
            words[comptime!(nth * cores.words() + row * cores.run() + word)] = u32::reinterpret(q[at]);
        }
    }
}
