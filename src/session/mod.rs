mod dry_run;
mod executor;
mod graph;
mod pace;
mod pieces;
mod pipeline;
mod rounds;
mod tensors;

use burn_moe_common::{Architecture, Pass, Snapshot, Trace};
use burn_moe_rocm::Draw;
pub(crate) use dry_run::DryRunSizes;
pub(crate) use executor::{CacheCopy, Executor, Kind, Outcome, Token, Work};
pub(crate) use pace::{Pace, STEP_TIME};
pub(crate) use rounds::Round;
pub use tensors::Output;

use crate::eval::ExpertUse;
use crate::logprobs::{check_ids, not_finite};
use crate::model::ModelRef;
use crate::{Error, Model, Result};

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
    tokens: Vec<Token>,
    /// The indices of the tokens that end a feed.
    lasts: Vec<usize>,
    /// The length of every sequence after them.
    lengths: Vec<usize>,
}

/// Some sequences being run on a model: their caches, their lengths, and the captured decode steps.
///
/// It stays on the thread that made it. Several sessions, on several threads, can share a model; on a GPU
/// they take turns. Cloning it copies the caches, and the copy captures its own graphs.
#[derive(Clone)]
pub struct Session<'m> {
    executor: Executor<'m>,
    context: usize,
    lengths: Vec<usize>,
    /// Whether passes add to `experts`.
    counting: bool,
    experts: ExpertUse,
    pace: Pace,
}

impl<'m> Session<'m> {
    /// Allocates room for `sequences` sequences of up to `context` tokens each, unless that does not fit
    /// beside the weights. Other sessions are not counted.
    pub fn new<A: Architecture>(model: &'m Model<A>, sequences: usize, context: usize) -> Result<Self> {
        Self::of(model.erased(), sequences, context)
    }

    pub(crate) fn of(model: ModelRef<'m>, sequences: usize, context: usize) -> Result<Self> {
        let memory = model.runtime.plan.memory_for(model.network, sequences, context.min(model.max_context()));
        memory.check()?;
        // A context that is too long is refused here.
        let mut size = memory.size;
        size.context = context;
        Ok(Self {
            executor: Executor::new(model, &size, memory.total(), false)?,
            context,
            lengths: vec![0; sequences],
            counting: false,
            experts: ExpertUse::default(),
            pace: Pace::new(model.pacing(), STEP_TIME, None),
        })
    }

    /// Appends tokens to sequences, given by index, all in the same forward passes. Returns
    /// [`vocab_size`](Model::vocab_size) logits for each token that `logits` selects, in the order fed.
    ///
    /// One token for each sequence is a decode step, which a GPU replays as a graph. A feed that is
    /// refused changes nothing; after a failure of the device, reset or restore the sequences that were fed.
    /// Once a file that the model still maps has been written to, every feed fails with that file's name.
    pub fn feed(&mut self, feeds: &[(usize, &[u32])], logits: Logits) -> Result<Vec<f32>> {
        let Placed { tokens, lasts, lengths } = self.place(feeds)?;
        let (wanted, most) = match logits {
            Logits::All if tokens.len() > lasts.len() => ((0..tokens.len()).collect(), Pass::MAX_OUTPUTS),
            _ => (lasts, self.pass_size(tokens.len(), feeds.len())),
        };
        let mut all = Vec::new();
        for (tokens, outputs) in passes(&tokens, &wanted, most) {
            let read: Vec<usize> = (0..outputs.len()).collect();
            let rows = self.run(Work { tokens, outputs: &outputs, read: &read, ..Work::default() })?.logits;
            if all.is_empty() { all = rows } else { all.extend(rows) }
        }
        self.lengths = lengths;
        Ok(all)
    }

    /// [`feed`](Self::feed), and then up to `most` tokens for each feed, each the likeliest after the one before.
    /// The logits stay on the device.
    ///
    /// Every feed gets the same number of tokens: at least one, and on a GPU as many as take about 40 ms. All but
    /// its last have been fed to the sequence, even past an end token. Where the logits are not finite, an error
    /// stands in the token's place; the other feeds are not affected.
    pub fn feed_greedy(&mut self, feeds: &[(usize, &[u32])], most: usize) -> Result<Vec<Vec<Result<u32>>>> {
        let Placed { tokens, lasts, mut lengths } = self.place(feeds)?;
        let is_one_step = tokens.len() == feeds.len() && tokens.len() <= Pass::MAX_TOKENS && !self.counting;
        let room = feeds.iter().map(|&(sequence, _)| self.context - lengths[sequence]).min().unwrap_or(0);
        let more_steps = if is_one_step { most.clamp(1, self.pace.steps()).min(room + 1) - 1 } else { 0 };

        let mut chosen = Vec::new();
        for (tokens, outputs) in passes(&tokens, &lasts, self.pass_size(tokens.len(), feeds.len())) {
            let draws = vec![Draw::default(); outputs.len()];
            let outcome = self.run(Work { tokens, outputs: &outputs, draws: &draws, more_steps, ..Work::default() })?;
            let of_row = |row: usize| outcome.drawn.iter().map(|step| step[row].ok_or_else(not_finite)).collect();
            chosen.extend((0..outputs.len()).map(of_row));
            if is_one_step {
                self.pace.record(0, outcome.step_time);
            }
        }
        feeds.iter().for_each(|&(sequence, _)| lengths[sequence] += more_steps);
        self.lengths = lengths;
        Ok(chosen)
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
            tokens.extend(ids.iter().zip(*length..).map(|(&id, position)| Token { id, slot: sequence, position }));
            lasts.push(tokens.len() - 1);
            *length += ids.len();
        }
        Ok(Placed { tokens, lasts, lengths })
    }

    /// The most of `tokens` tokens, in this many feeds, that go in one pass.
    fn pass_size(&self, tokens: usize, feeds: usize) -> usize {
        if tokens == feeds { Pass::MAX_TOKENS } else { self.pace.most_tokens }
    }

    /// Runs one pass, and counts its experts if that is on.
    fn run(&mut self, mut work: Work) -> Result<Outcome> {
        work.trace = work.trace.or(self.counting.then(Trace::default));
        let mut outcome = self.executor.run(work)?;
        for (layer, experts, ids) in outcome.routes.drain(..).filter(|_| self.counting) {
            self.experts.count(layer, experts, ids);
        }
        Ok(outcome)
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
        self.executor.snapshot(sequence, length)
    }

    /// Replaces a sequence with a snapshot from any session on the same model.
    pub fn restore(&mut self, sequence: usize, snapshot: &Snapshot) -> Result<()> {
        self.length(sequence)?;
        self.executor.restore(sequence, snapshot)?;
        self.lengths[sequence] = snapshot.length();
        Ok(())
    }

    /// Whether decode steps have run, and all of them as hardware graphs.
    pub fn decodes_as_graph(&self) -> bool {
        self.executor.decodes_as_graph()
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

    fn check(&self, ids: &[u32], length: usize) -> Result<()> {
        let total = length + ids.len();
        if ids.is_empty() {
            return Err(Error::Input("there are no tokens to feed".into()));
        }
        check_ids(ids, self.executor.model.vocab_size())?;
        if total > self.context {
            return Err(Error::Input(format!("{total} tokens do not fit the context of {}", self.context)));
        }
        Ok(())
    }

    fn no_sequence(&self, sequence: usize) -> Error {
        Error::Input(format!("the session has {} sequences, and none numbered {sequence}", self.lengths.len()))
    }
}

/// Cuts `tokens` into passes of at most `most`, each with the indices in it of those that are `wanted`.
fn passes<'a>(
    tokens: &'a [Token],
    wanted: &'a [usize],
    most: usize,
) -> impl Iterator<Item = (&'a [Token], Vec<usize>)> {
    tokens.chunks(most).zip((0..).step_by(most)).map(move |(tokens, first)| {
        let own = &wanted[wanted.partition_point(|&at| at < first)..wanted.partition_point(|&at| at < first + most)];
        (tokens, own.iter().map(|at| at - first).collect())
    })
}
