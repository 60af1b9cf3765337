//! The size of the caches that a scheduler's sequences share.

use burn_moe_rocm::DeviceInfo;

use super::memory::Needs;
use super::{Memory, Plan};
use crate::model::check_context;
use crate::{Error, LanguageModel, Result, StateSize, stage};

/// Tokens for each sequence that a placement leaves room for, moving experts to the CPU if it must. With no context
/// named, a pool that cannot hold this many for one sequence is refused.
const ASSURED_TOKENS: usize = 4096;
/// The tokens of a default pool when the experts do not all fit, and want the same memory. A placement assures no more.
const BESIDE_CACHE_TOKENS: usize = 32_768;
/// What saved recurrent states may take by default, beyond the first two.
const SAVED_BYTES: u64 = 512 << 20;

/// The pool of pages that holds the keys and values of all of a scheduler's sequences, and their recurrent states.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct PoolOptions {
    /// The most sequences that run at once; 8 by default.
    pub sequences: usize,
    /// The most tokens in one sequence. `None` is the model's own limit, as far as memory allows.
    pub context: Option<usize>,
    /// The tokens that the pool holds. `None` is a whole context for each sequence, as far as memory allows, but 32,768
    /// if some experts stay on the host.
    pub tokens: Option<usize>,
    /// Tokens in a page: a power of two, 256 by default.
    pub page_size: usize,
    /// Whether what was computed for one prompt is kept for others that start alike. On by default.
    pub reuse_prefixes: bool,
    /// Recurrent states that are kept for that, besides those in the slots of idle sequences. `None` is two more
    /// than there are sequences, but no more than fit 512 MiB unless that is under two.
    pub saved_states: Option<usize>,
}

impl Default for PoolOptions {
    fn default() -> Self {
        Self { sequences: 8, context: None, tokens: None, page_size: 256, reuse_prefixes: true, saved_states: None }
    }
}

/// The sizes that a pool may have, in pages that sequences can fill.
pub(super) struct PoolSizes {
    /// The size with no such pages.
    empty: StateSize,
    least: usize,
    /// Pages for one whole context.
    whole: usize,
    wanted: usize,
}

impl PoolSizes {
    pub fn new(plan: &Plan, model: &dyn LanguageModel, options: &PoolOptions) -> Result<Self> {
        let PoolOptions { sequences, page_size, reuse_prefixes, .. } = *options;
        let context = options.context.unwrap_or(model.config().max_position_embeddings);
        check_context(model.config(), context)?;
        if sequences == 0 || options.tokens == Some(0) || !page_size.is_power_of_two() {
            let problem = "a pool needs a sequence, a token, and a page size that is a power of two";
            return Err(Error::Request(format!("{problem}, unlike {options:?}")));
        } else if let Some(tokens) = options.tokens.filter(|&tokens| options.context.is_some() && tokens < context) {
            return Err(Error::Request(format!("a pool of {tokens} tokens cannot hold a context of {context}")));
        }
        let whole = context.div_ceil(page_size);
        let given = options.tokens.map(|tokens| tokens.div_ceil(page_size));
        let least = if options.context.is_some() { whole } else { whole.min(ASSURED_TOKENS.div_ceil(page_size)) };

        let one_state = StateSize { slots: 1, ..StateSize::default() };
        let saved = match model.state_layout().bytes(&one_state, model.vocabulary().dtype()) {
            bytes @ 1.. if reuse_prefixes => {
                options.saved_states.unwrap_or(((SAVED_BYTES / bytes) as usize).clamp(2, sequences.saturating_add(2)))
            }
            _ => 0,
        };
        // A reused prefix's last page is copied, so even a lone sequence needs one page more than it fills.
        let pages = usize::from(reuse_prefixes);
        let slots = sequences.saturating_add(saved);
        Ok(Self {
            empty: StateSize { sequences, context, slots, pages, page_size, cache_type: plan.cache_type },
            least: given.unwrap_or(least),
            whole,
            wanted: given.unwrap_or(whole.saturating_mul(sequences)),
        })
    }

    fn with_pages(&self, pages: usize) -> StateSize {
        let context = self.empty.context.min(pages.saturating_mul(self.empty.page_size));
        StateSize { context, pages: self.empty.pages.saturating_add(pages), ..self.empty }
    }

    /// The size that a placement must leave room for.
    pub fn assured(&self) -> StateSize {
        let pages = ASSURED_TOKENS.div_ceil(self.empty.page_size).saturating_mul(self.empty.sequences);
        self.with_pages(pages.clamp(self.least, self.pages_beside_cache()))
    }

    fn pages_beside_cache(&self) -> usize {
        BESIDE_CACHE_TOKENS.div_ceil(self.empty.page_size).clamp(self.least, self.wanted)
    }

    /// The size when some experts stay on the host.
    pub fn beside_cache(&self) -> StateSize {
        self.with_pages(self.pages_beside_cache())
    }
}

impl Plan {
    /// The size of the pool that `options` ask for, however much memory there is.
    pub fn whole_pool(&self, model: &dyn LanguageModel, options: &PoolOptions) -> Result<StateSize> {
        PoolSizes::new(self, model, options).map(|sizes| sizes.with_pages(sizes.wanted))
    }

    /// What `model`, which this is the plan of, needs with the pool that `options` and its memory allow. If not even
    /// the smallest fits, [`Memory::check`] says so.
    pub fn memory_for_pool(&self, model: &dyn LanguageModel, options: &PoolOptions) -> Result<Memory> {
        let sizes = PoolSizes::new(self, model, options)?;
        let placement = self.placement_of(model);
        let is_host = DeviceInfo::of(&stage::devices(model)[0]).is_host;
        let mut needs = Needs::new(self, model, sizes.empty);

        if placement.hosts_experts() && !is_host {
            for size in [sizes.beside_cache(), sizes.assured()] {
                needs.size = size;
                if let memory = needs.memory(&placement)
                    && memory.check().is_ok()
                {
                    return Ok(memory);
                }
            }
        }

        // Bisects for the most pages that fit, up to twice those that are wanted.
        let (mut fitting, mut too_many) = (sizes.least, sizes.wanted.saturating_mul(2).saturating_add(1));
        while too_many - fitting > 1 {
            let pages = fitting.midpoint(too_many);
            needs.size = sizes.with_pages(pages);
            let memory = needs.memory(&placement);
            // CubeCL allows no buffer over a quarter of a GPU.
            let buffer = needs.largest_cache().saturating_mul(4);
            let allowed = is_host || memory.devices[0].limit.is_none_or(|limit| buffer <= limit);
            *(if allowed && memory.check().is_ok() { &mut fitting } else { &mut too_many }) = pages;
        }
        // Scratch is an estimate, so an eighth stays free. Beyond one context, half of the host is left to others.
        let safe = fitting - fitting / 8;
        let pages = if is_host { safe.min(sizes.whole).max(fitting / 2) } else { safe };
        needs.size = sizes.with_pages(pages.clamp(sizes.least, sizes.wanted));
        Ok(needs.memory(&placement))
    }
}
