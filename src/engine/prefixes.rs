//! The prefixes that are kept for reuse, and which of them serves a prompt best.

/// How much a saved recurrent state is worth.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Keep {
    /// At most one sequence is expected to go on from it. That one takes it over. Among older states, it goes first.
    Spare,
    /// It follows a user's message, and is spare once a later one's is saved.
    Turn,
    /// Several conversations start with it.
    Shared,
}

/// Tokens whose keys and values are in the pool.
pub struct Prefix {
    pub salt: String,
    pub ids: Vec<u32>,
    pub pages: Vec<u32>,
    /// In a recurrent model, the slot that holds the state after exactly these tokens.
    pub state: Option<(usize, Keep)>,
}

/// What the prefixes have in common with a prompt.
#[derive(Clone, Copy, Default)]
pub struct Match {
    /// The prefix that stands in for the most tokens, and their number.
    pub prefix: Option<usize>,
    pub length: usize,
    /// The most tokens that any prefix shares with the prompt, whether or not a state was saved there.
    pub parting: usize,
}

pub fn shared_length(a: &[u32], b: &[u32]) -> usize {
    // Slices are compared many tokens at a time.
    const STRIDE: usize = 64;
    let whole = a.chunks_exact(STRIDE).zip(b.chunks_exact(STRIDE)).take_while(|(a, b)| a == b).count() * STRIDE;
    whole + a[whole..].iter().zip(&b[whole..]).take_while(|(a, b)| a == b).count()
}

/// Keys and values can be cut back to any token, but recurrent state is reused only where it was saved.
pub fn best_match(prefixes: &[Prefix], salt: &str, ids: &[u32]) -> Match {
    let mut best = Match::default();
    for (index, prefix) in prefixes.iter().enumerate().filter(|(_, prefix)| prefix.salt == salt) {
        let shared = shared_length(&prefix.ids, ids);
        best.parting = best.parting.max(shared);
        if shared > best.length && (prefix.state.is_none() || shared == prefix.ids.len()) {
            best.prefix = Some(index);
            best.length = shared;
        }
    }
    best
}
