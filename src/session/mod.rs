mod dry_run;
mod greedy;
mod replay;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::rc::Rc;
use std::time::Duration;

use burn::tensor::kind::Basic;
use burn::tensor::{Device, Element, Tensor};
use burn_moe_checkpoint::one_line;
use burn_moe_common::{Pass, Snapshot, State};
use burn_moe_rocm::Place;
use bytesize::ByteSize;

use crate::eval::ExpertUse;
use crate::rank::check_ids;
use crate::{Error, Model, Result};
pub(crate) use dry_run::DryRunSizes;
use replay::Replay;

/// The most tokens of prompts in a pass on the CPU. More would push an expert's inputs out of the processor's cache.
const CPU_PASS: usize = 512;

/// The tokens that [`Session::feed`] returns logits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Logits {
    /// The last one of each feed.
    Last,
    /// All of them.
    All,
}

/// Some feeds, checked.
struct Placed {
    tokens: Vec<(u32, Place)>,
    /// The indices of those that end a feed.
    lasts: Vec<usize>,
    /// Of every sequence, after them.
    lengths: Vec<usize>,
}

/// Some sequences being run on a model: their caches, their lengths, and the captured decode steps.
///
/// It stays on the thread that made it. Several sessions, on several threads, can share a model; on a GPU
/// they take turns.
pub struct Session<'m> {
    model: &'m Model,
    state: Rc<RefCell<State>>,
    context: usize,
    /// What it needs on the device, the weights included.
    bytes: u64,
    lengths: Vec<usize>,
    /// By number of sequences. `None` if the model cannot be captured.
    replays: Option<BTreeMap<usize, Replay<'m>>>,
    /// Whether passes add to `experts`.
    counting: bool,
    experts: ExpertUse,
    /// What a greedy step last took.
    step_time: Option<Duration>,
}

impl<'m> Session<'m> {
    /// Allocates room for `sequences` sequences of up to `context` tokens each, unless that does not fit
    /// beside the weights. Other sessions are not counted.
    pub fn new(model: &'m Model, sequences: usize, context: usize) -> Result<Self> {
        let memory = model.plan().memory_for(model.network(), sequences, context.min(model.max_context()));
        memory.check()?;
        let state = Rc::new(RefCell::new(model.in_turn(|| model.network().new_state(sequences, context))?));
        Ok(Self {
            model,
            state,
            context,
            bytes: memory.total(),
            lengths: vec![0; sequences],
            replays: model.can_be_captured().then(BTreeMap::new),
            counting: false,
            experts: ExpertUse::default(),
            step_time: None,
        })
    }

    /// Appends tokens to sequences, given by index, all in the same forward passes. Returns
    /// [`vocab_size`](Model::vocab_size) logits for each token that `logits` selects, in the order fed.
    ///
    /// One token for each sequence is a decode step, which a GPU replays as a graph. A feed that is
    /// refused changes nothing; after a failure of the device, reset or restore the sequences that were fed.
    /// Once a file that the model still maps has been written to, every feed fails with that file's name.
    pub fn feed(&mut self, feeds: &[(usize, &[u32])], logits: Logits) -> Result<Vec<f32>> {
        let (model, bytes, Placed { tokens, lasts, lengths }) = (self.model, self.bytes, self.place(feeds)?);
        let rows =
            model.with_weights(|| self.run(&tokens, &lasts, logits, |logits| read::<_, _, f32>(logits, bytes)))?;
        self.lengths = lengths;
        let mut rows = rows.into_iter();
        let mut all = rows.next().unwrap_or_default();
        rows.for_each(|next| all.extend(next));
        Ok(all)
    }

    fn place(&self, feeds: &[(usize, &[u32])]) -> Result<Placed> {
        let mut lengths = self.lengths.clone();
        let (mut tokens, mut lasts) = (Vec::new(), Vec::new());
        for &(sequence, ids) in feeds {
            let length = lengths.get_mut(sequence).ok_or_else(|| self.no_sequence(sequence))?;
            if *length != self.lengths[sequence] {
                return Err(Error::Input(format!("the sequence {sequence} is fed twice in one call")));
            }
            self.check(ids, *length)?;
            tokens.extend(ids.iter().zip(*length..).map(|(&id, position)| (id, Place::new(sequence, position))));
            lasts.push(tokens.len() - 1);
            *length += ids.len();
        }
        Ok(Placed { tokens, lasts, lengths })
    }

    /// Runs tokens in as many passes as they need, and gives what `take` makes of the logits of each.
    fn run<T>(
        &mut self,
        tokens: &[(u32, Place)],
        lasts: &[usize],
        logits: Logits,
        take: impl Fn(Tensor<2>) -> Result<T>,
    ) -> Result<Vec<T>> {
        let mut out = Vec::new();
        let decoding = tokens.len() == lasts.len();
        let most = match logits {
            _ if decoding => Pass::MAX_TOKENS,
            Logits::All => Pass::MAX_OUTPUTS,
            Logits::Last if self.model.device() == Device::flex() => CPU_PASS,
            Logits::Last => Pass::MAX_TOKENS,
        };
        for (tokens, first) in tokens.chunks(most).zip((0..).step_by(most)) {
            if decoding || logits == Logits::All {
                out.push(take(self.forward_all(tokens, decoding)?)?);
                continue;
            }
            let wanted = lasts.iter().filter_map(|last| last.checked_sub(first)).filter(|&last| last < tokens.len());
            let wanted: Vec<usize> = wanted.collect();
            // A pass that ends no feed still computes one row, so that its failure is seen here.
            let rows = self.forward(tokens, Some(if wanted.is_empty() { &[0] } else { &wanted }))?;
            if wanted.is_empty() {
                read::<_, _, f32>(rows, self.bytes)?;
            } else {
                out.push(take(rows)?);
            }
        }
        Ok(out)
    }

    /// The number of tokens in a sequence.
    pub fn length(&self, sequence: usize) -> Result<usize> {
        self.lengths.get(sequence).copied().ok_or_else(|| self.no_sequence(sequence))
    }

    /// Empties a sequence, so that its slot can take another.
    pub fn reset(&mut self, sequence: usize) -> Result<()> {
        self.length(sequence)?;
        self.lengths[sequence] = 0;
        Ok(())
    }

    /// A copy of a sequence as it is now. This is the only way back to an earlier point: recurrent
    /// state cannot be cut back.
    pub fn snapshot(&self, sequence: usize) -> Result<Snapshot> {
        let length = self.length(sequence)?;
        Ok(self.model.in_turn(|| self.state.borrow().snapshot(sequence, length))?)
    }

    /// Replaces a sequence with a snapshot from any session on the same model.
    pub fn restore(&mut self, sequence: usize, snapshot: &Snapshot) -> Result<()> {
        self.length(sequence)?;
        self.model.in_turn(|| self.state.borrow_mut().restore(sequence, snapshot))?;
        self.lengths[sequence] = snapshot.length();
        Ok(())
    }

    /// Whether decode steps have run, and all of them as hardware graphs.
    pub fn decodes_as_graph(&self) -> bool {
        self.replays.as_ref().is_some_and(|replays| !replays.is_empty() && replays.values().all(Replay::is_hardware))
    }

    /// Starts or pauses the counting of the routers' choices, which is off at first. While it is on, every pass
    /// reads them back from the device, and none is replayed as a graph.
    pub fn count_experts(&mut self, on: bool) {
        self.counting = on;
    }

    /// The experts that were chosen for all the tokens fed while [counting](Self::count_experts) was on.
    pub fn expert_use(&self) -> &ExpertUse {
        &self.experts
    }

    fn forward_all(&mut self, tokens: &[(u32, Place)], decoding: bool) -> Result<Tensor<2>> {
        if decoding && let Some(replay) = self.replay(tokens.len())? {
            return replay.run(|pass| pass.overwrite(tokens));
        }
        self.forward(tokens, None)
    }

    /// The decode step of this many sequences, if it can be replayed.
    fn replay(&mut self, sequences: usize) -> Result<Option<&mut Replay<'m>>> {
        let Some(replays) = self.replays.as_mut().filter(|_| !self.counting) else { return Ok(None) };
        Ok(Some(match replays.entry(sequences) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                let tokens = vec![(0, Place::SCRATCH); sequences];
                dry_run::prepare(self.model, &tokens, None, &mut self.state.borrow_mut());
                new.insert(Replay::capture(self.model, &self.state, &tokens)?)
            }
        }))
    }

    fn forward(&mut self, tokens: &[(u32, Place)], outputs: Option<&[usize]>) -> Result<Tensor<2>> {
        let (pass, mut state) = (&pass(self.model, tokens, outputs)?, self.state.borrow_mut());
        dry_run::prepare(self.model, tokens, outputs, &mut state);
        if self.counting {
            state.record_routes();
        }
        let (network, state) = (self.model.network(), &mut *state);
        let logits = if self.model.device() == Device::flex() {
            // On one of the pool's threads, since from outside it every op would put this thread to sleep and wake it.
            rayon::scope(|_| network.forward(pass, state))
        } else {
            network.forward(pass, state)
        };
        for (layer, experts, ids) in state.take_routes() {
            self.experts.count(layer, experts, read(ids, self.bytes)?);
        }
        Ok(logits?)
    }

    fn check(&self, ids: &[u32], length: usize) -> Result<()> {
        let total = length + ids.len();
        if ids.is_empty() {
            return Err(Error::Input("there are no tokens to feed".into()));
        }
        check_ids(ids, self.model.vocab_size())?;
        if total > self.context {
            return Err(Error::Input(format!("{total} tokens do not fit the context of {}", self.context)));
        }
        Ok(())
    }

    fn no_sequence(&self, sequence: usize) -> Error {
        Error::Input(format!("the session has {} sequences, and none numbered {sequence}", self.lengths.len()))
    }
}

/// Copies the caches. The copy captures its own graphs.
impl Clone for Session<'_> {
    fn clone(&self) -> Self {
        let (state, replays) =
            (self.model.in_turn(|| self.state.borrow().clone()), self.replays.as_ref().map(|_| BTreeMap::new()));
        let (lengths, experts) = (self.lengths.clone(), self.experts.clone());
        Self { state: Rc::new(RefCell::new(state)), lengths, replays, experts, ..*self }
    }
}

/// Destroying a graph waits for its stream, so it needs a turn too.
impl Drop for Session<'_> {
    fn drop(&mut self) {
        self.model.in_turn(|| self.replays = None);
    }
}

fn pass(model: &Model, tokens: &[(u32, Place)], outputs: Option<&[usize]>) -> Result<Pass> {
    let pass = Pass::new(tokens, &model.device())?;
    Ok(if let Some(outputs) = outputs { pass.with_outputs(outputs)? } else { pass })
}

/// Waits for the device, which is where a failed kernel or allocation shows.
fn read<const D: usize, K: Basic, E: Element>(values: Tensor<D, K>, needed: u64) -> Result<Vec<E>> {
    values
        .try_into_data()
        .map_err(|error| failed(&error, needed))?
        .try_into_vec_as()
        .map_err(|error| failed(&error, needed))
}

fn failed(error: &dyn std::fmt::Display, needed: u64) -> Error {
    Error::Device(format!("the device failed, in a session that needs about {}: {}", ByteSize(needed), one_line(error)))
}
