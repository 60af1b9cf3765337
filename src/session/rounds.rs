//! Rounds of drafting: draft some tokens, verify them in one pass, and commit those that were accepted.
//!
//! The verifying pass is *tentative*. It writes keys and values, which later tokens simply overwrite, but leaves
//! recurrent state alone. Only the scheduler knows which tokens were accepted and which came next, so each pass leaves
//! something *unsettled*, and the next begins by settling it: recurrent layers run again over the accepted tokens, and
//! a draft head's cache catches up.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::rc::Rc;

use burn::tensor::{DType, Int, Tensor};
use burn_moe_common::{DraftHead, Error, Pass, State, Tape, stage};
use burn_moe_rocm::{GraphInput, Ids, PageTable, Place};

use super::executor::Token;
use super::graph::{DecodeGraph, Repeatable};
use crate::Result;
use crate::model::ModelRef;

type Shared<T> = Rc<RefCell<T>>;

/// The drafts of a round.
#[derive(Clone, Copy)]
pub struct Round<'a> {
    /// For each sequence.
    pub count: usize,
    /// `[sequence, draft]`. Without them, the model's head drafts.
    pub given: Option<&'a [u32]>,
}

/// One sequence's tokens in a pass that is not settled.
struct Run {
    slot: usize,
    position: usize,
    length: usize,
    /// The token that follows each of those that the sequence has kept.
    following: Vec<u32>,
}

#[expect(clippy::large_enum_variant, reason = "an executor holds only one")]
enum Left {
    /// The `[tokens, hidden_size]` final hidden states of an ordinary pass.
    Hidden(Tensor<2>),
    /// The padded sequences and the drafts of a round, whose steps hold the rest.
    Round([usize; 2]),
}

struct Unsettled {
    runs: Vec<Run>,
    pages: Option<PageTable>,
    left: Left,
}

impl Unsettled {
    /// The following token and the place of each token, padded to `count` runs. Runs that keep nothing touch no cache.
    fn placed(&self, count: usize) -> Vec<(u32, Place)> {
        let padding = Run { slot: 0, position: 0, length: self.runs[0].length, following: Vec::new() };
        let runs = self.runs.iter().chain(std::iter::repeat(&padding)).take(count);
        runs.flat_map(|run| {
            let place = move |at: usize| match run.following.is_empty() {
                true => Place::scratch(at as u16),
                false => Place::new(run.slot, run.position + at),
            };
            (0..run.length).map(move |at| (run.following.get(at).copied().unwrap_or(0), place(at)))
        })
        .collect()
    }

    /// The index among the pass's tokens of the last that `slot` has kept.
    fn last_kept(&self, slot: usize) -> Option<usize> {
        let at = self.runs.iter().position(|run| run.slot == slot)?;
        let before: usize = self.runs[..at].iter().map(|run| run.length).sum();
        Some(before + self.runs[at].following.len().checked_sub(1)?)
    }
}

/// The steps of the rounds of one size.
struct Steps<'m> {
    verify: Verify<'m>,
    /// What the last verifying pass left.
    tape: Shared<Tape>,
    /// The places to keep, with each token's follower as its id.
    settling: Shared<Pass>,
    /// Gives the head's stream for the pass's tokens, if there is a head.
    settle: Repeatable<'m, Option<Tensor<2>>>,
    draft: Option<Drafter<'m>>,
}

enum Verify<'m> {
    Graph(DecodeGraph<'m>),
    Plain(Box<Pass>),
}

struct Drafter<'m> {
    /// The head's stream at each sequence's last token.
    stream: Shared<GraphInput>,
    /// The places of the first draft, whose ids are each sequence's own last token, and of those that follow.
    passes: Shared<Vec<Pass>>,
    /// Gives the ids of the verifying pass.
    run: Repeatable<'m, Tensor<1, Int>>,
}

/// What an executor keeps between rounds.
pub struct Rounds<'m> {
    model: ModelRef<'m>,
    state: Shared<State>,
    /// By padded sequences and drafts.
    steps: BTreeMap<[usize; 2], Steps<'m>>,
    unsettled: Option<Unsettled>,
    /// `[sequences, tokens of each, vocab_size]`, of the last verifying pass.
    logits: Option<Tensor<3>>,
}

/// A pass of `count` runs of `length` tokens that touch no cache.
pub fn scratch_pass(model: ModelRef, [count, length]: [usize; 2], pages: Option<&PageTable>) -> Result<Pass> {
    let tokens: Vec<_> = (0..count * length).map(|at| (0, Place::scratch((at % length) as u16))).collect();
    let kept = vec![0; count];
    model.pass(&tokens, pages, (length > 1).then_some(&kept))
}

/// Writes the head's cache for the tokens of `pass`, whose ids are their followers.
pub fn attend(
    model: ModelRef,
    head: &dyn DraftHead,
    hidden: Tensor<2>,
    following: Tensor<1, Int>,
    pass: &Pass,
    state: &mut State,
) -> burn_moe_common::Result<Tensor<2>> {
    let embedded = model.network.embed(following)?.into_tensor()?;
    pass.with_places(&model.device(), |places| head.attend(hidden, embedded, places, state))
}

impl<'m> Rounds<'m> {
    pub fn new(model: ModelRef<'m>, state: Shared<State>) -> Self {
        Self { model, state, steps: BTreeMap::new(), unsettled: None, logits: None }
    }

    pub fn has_steps(&self, size: [usize; 2]) -> bool {
        self.steps.contains_key(&size)
    }

    /// Whether all rounds so far were hardware graphs, if there have been any.
    pub fn are_graphs(&self) -> Option<bool> {
        let is_hardware = |steps: &Steps| matches!(&steps.verify, Verify::Graph(graph) if graph.is_hardware());
        (!self.steps.is_empty()).then(|| self.steps.values().all(is_hardware))
    }

    /// Makes the steps for a size, as graphs if `captures`. That needs every GPU to itself.
    pub fn prepare(
        &mut self,
        size @ [count, drafts]: [usize; 2],
        pages: Option<&PageTable>,
        captures: bool,
    ) -> Result<()> {
        let Entry::Vacant(entry) = self.steps.entry(size) else { return Ok(()) };
        let model = self.model;
        let whole = || scratch_pass(model, [count, drafts + 1], pages);
        let verify = match captures {
            true => Verify::Graph(DecodeGraph::capture(model, &self.state, whole()?, true)?),
            false => Verify::Plain(Box::new(whole()?)),
        };
        // A graph can read another's buffers only if those stay where they are, and has one device.
        let graph = if let Verify::Graph(graph) = &verify { Some(graph).filter(|it| it.is_hardware()) } else { None };
        let device = (graph.is_some() && stage::devices(model.network).len() == 1).then(|| model.device());

        let tape = Rc::new(RefCell::new(graph.map(DecodeGraph::tape).unwrap_or_default()));
        let settling = Rc::new(RefCell::new(whole()?));
        let (own_tape, pass, state) = (tape.clone(), settling.clone(), self.state.clone());
        let settle = Repeatable::new(device.as_ref(), move || {
            let (tape, pass, state) = (own_tape.borrow(), pass.borrow(), &mut *state.borrow_mut());
            tape.commit(&pass, state)?;
            let head = model.network.draft_head().zip(tape.hidden.clone());
            head.map(|(head, hidden)| attend(model, head, hidden, pass.ids(), &pass, state)).transpose()
        });

        let draft = model.network.draft_head().map(|head| -> Result<Drafter> {
            let (width, dtype) = (model.network.config().hidden_size, model.network.vocabulary().dtype());
            let stream = Rc::new(RefCell::new(GraphInput::new([count, width], dtype, &model.device())));
            let passes = (0..(drafts - 1).max(1)).map(|_| scratch_pass(model, [count, 1], pages));
            let passes = Rc::new(RefCell::new(passes.collect::<Result<Vec<_>>>()?));
            let (own_stream, own_passes, state) = (stream.clone(), passes.clone(), self.state.clone());
            let run = Repeatable::new(device.as_ref(), move || {
                let (passes, state) = (own_passes.borrow(), &mut *state.borrow_mut());
                let (mut x, mut ids) = (own_stream.borrow().tensor(), vec![passes[0].ids()]);
                for nth in 0..drafts {
                    let hidden = head.finish(x.clone(), state)?;
                    let drafted = ids.push_mut(model.runtime.ops.argmax(model.network.logits(hidden.clone())?)?);
                    if nth + 1 < drafts {
                        x = attend(model, head, hidden, drafted.clone(), &passes[nth], state)?;
                    }
                }
                Ok(Tensor::stack::<2>(ids, 1).flatten(0, 1))
            });
            Ok(Drafter { stream, passes, run })
        });
        entry.insert(Steps { verify, tape, settling, settle, draft: draft.transpose()? });
        Ok(())
    }

    /// Notes the hidden states of an ordinary pass, in which each of `tokens` began a run of `steps` if that is over 1.
    pub fn leave(&mut self, tokens: &[Token], steps: usize, pages: Option<&PageTable>, hidden: Tensor<2>) {
        self.unsettled =
            Some(Unsettled { runs: runs(tokens, steps), pages: pages.cloned(), left: Left::Hidden(hidden) });
    }

    /// Tells it all the tokens that the sequence in `slot` has, now that the last pass's results have been chosen from.
    pub fn conclude(&mut self, slot: usize, ids: &[u32]) {
        for run in self.unsettled.iter_mut().flat_map(|it| &mut it.runs).filter(|run| run.slot == slot) {
            run.following = ids.iter().skip(run.position + 1).take(run.length).copied().collect();
            // The last token of a prompt that is only scored has no follower, but its place must not stay unwritten.
            run.following.resize(run.following.len().max(1), 0);
        }
    }

    /// Whether the head can draft for `slot`: that takes the hidden state of its last token.
    pub fn can_draft(&self, slot: usize) -> bool {
        self.unsettled.as_ref().is_some_and(|it| it.last_kept(slot).is_some())
    }

    /// Settles the last pass. Returns the head's stream at the last token of each of `wanted`, padded to `count` rows.
    pub fn settle(&mut self, wanted: &[Token], count: usize) -> Result<Option<Tensor<2>>> {
        let Some(unsettled) = self.unsettled.take() else { return Ok(None) };
        let (model, pages) = (self.model, unsettled.pages.as_ref());
        let stream = match unsettled.left {
            Left::Round(size) => {
                let steps = self.steps.get_mut(&size).expect("a round has its steps");
                let mut kept: Vec<usize> = unsettled.runs.iter().map(|run| run.following.len()).collect();
                kept.resize(size[0], 0);
                steps.settling.borrow_mut().overwrite(&unsettled.placed(size[0]), None, pages, Some(&kept))?;
                steps.settle.run()?
            }
            Left::Hidden(ref hidden) => {
                let pass = Pass::paged(&unsettled.placed(unsettled.runs.len()), pages, None, &model.device())?;
                let run = |head| attend(model, head, hidden.clone(), pass.ids(), &pass, &mut self.state.borrow_mut());
                model.network.draft_head().map(run).transpose()?
            }
        };
        let mut rows: Vec<i32> = wanted.iter().map(|it| unsettled.last_kept(it.slot).unwrap_or(0) as i32).collect();
        rows.resize(count, 0);
        let rows = || Tensor::from_data(rows.as_slice(), (&model.device(), DType::I32));
        Ok(stream.filter(|_| !wanted.is_empty()).map(|stream| stream.select(0, rows())))
    }

    /// Drafts after each of `tokens`, and verifies. `stream` is what [`settle`](Self::settle) gave for them. Returns
    /// the ids of the verifying pass, `[padded sequences, 1 + drafts]` flattened.
    pub fn verify(
        &mut self,
        size @ [count, drafts]: [usize; 2],
        tokens: &[Token],
        given: Option<&[u32]>,
        stream: Option<Tensor<2>>,
        pages: Option<&PageTable>,
    ) -> Result<Tensor<1, Int>> {
        let steps = self.steps.get_mut(&size).expect("the steps have been prepared");
        let place = |row: usize, at: usize, offset: usize| match tokens.get(row) {
            Some(token) => Place::new(token.slot, token.position + at),
            None => Place::scratch(offset as u16),
        };
        let id = |row: usize, at: usize| match (tokens.get(row), given) {
            (Some(token), _) if at == 0 => token.id,
            (Some(_), Some(given)) => given[row * drafts + at - 1],
            _ => 0,
        };
        let placed: Vec<_> =
            (0..count).flat_map(|row| (0..=drafts).map(move |at| (id(row, at), place(row, at, at)))).collect();
        let ids = match (given, steps.draft.as_mut().zip(stream)) {
            (Some(_), _) => {
                Ids::new(&placed.iter().map(|it| it.0.cast_signed()).collect::<Vec<_>>(), &self.model.device()).tensor()
            }
            (None, Some((drafter, stream))) => {
                drafter.stream.borrow_mut().overwrite_rows(stream, 0, 1).map_err(Error::from)?;
                for (at, pass) in drafter.passes.borrow_mut().iter_mut().enumerate() {
                    let own: Vec<_> = (0..count).map(|row| (id(row, 0), place(row, at, 0))).collect();
                    pass.overwrite(&own, None, pages, None)?;
                }
                drafter.run.run()?
            }
            (None, None) => return Err(Error::Request("there is nothing to draft from".into()).into()),
        };

        let overwrite = |pass: &mut Pass| pass.overwrite(&placed, Some(ids.clone()), pages, Some(&vec![0; count]));
        let (logits, tape) = match &mut steps.verify {
            Verify::Graph(graph) => (graph.replay(overwrite)?, graph.tape()),
            Verify::Plain(pass) => {
                overwrite(pass)?;
                self.model.forward(pass, &mut self.state.borrow_mut(), true)?
            }
        };
        steps.tape.replace(tape);
        self.logits = Some(logits.reshape([count, drafts + 1, self.model.vocab_size()]));
        self.unsettled =
            Some(Unsettled { runs: runs(tokens, drafts + 1), pages: pages.cloned(), left: Left::Round(size) });
        Ok(ids)
    }

    /// The logits that follow each sequence's token number `step` of the last verifying pass.
    pub fn logits(&self, step: usize) -> Tensor<2> {
        self.logits.clone().expect("a round has been verified").narrow(1, step, 1).squeeze_dim(1)
    }
}

fn runs(tokens: &[Token], steps: usize) -> Vec<Run> {
    let run = |own: &[Token]| Run {
        slot: own[0].slot,
        position: own[0].position,
        length: own.len() * steps,
        following: Vec::new(),
    };
    tokens.chunk_by(|a, b| a.slot == b.slot).map(run).collect()
}
