//! Following one sequence's text, to say which tokens may come next.

use std::sync::Arc;

use llguidance::Matcher;
use llguidance::toktrie::SimpleVob;

use super::grammar::cause;
use super::{Constraint, Grammar, Vocabulary};
use crate::reasoning::{END_THINK, THINK};
use crate::{Error, Result, Tokenizer};

/// The white space that may follow the reasoning, and is no part of the answer.
const GAP: &str = r"/[ \n]{1,4}/?";

/// Where a text starts.
#[derive(Clone, Copy, PartialEq)]
pub enum Opening {
    Answer,
    /// The prompt has opened the reasoning.
    Reasoning,
    /// The model may open it.
    Either,
}

/// When a grammar takes hold of a text.
pub struct Plan {
    vocabulary: Arc<Vocabulary>,
    first: Part,
    /// The grammar that takes hold after the reasoning, or at one of the `openers`, which it starts with.
    later: Matcher,
    /// For a text that is held from its first token: its grammar, and any token that opens the reasoning instead.
    at_once: Option<(Matcher, Option<u32>)>,
    /// If there are any, the answer is free until one of them comes. Each is a tag in angle brackets.
    openers: Vec<String>,
    /// Whether the text is free again as soon as the grammar is satisfied.
    pub lets_go: bool,
    /// Whether the text may end with its reasoning still open.
    pub may_end_in_reasoning: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Part {
    /// A free text, whose reasoning may still open.
    Start,
    Reasoning,
    /// A free answer.
    Answer,
    Held,
}

impl Plan {
    /// Holds the whole answer to the expression `start`.
    pub fn whole(grammar: &Grammar, start: &str, opening: Opening, tokenizer: &Tokenizer) -> Result<Self> {
        let vocabulary = tokenizer.vocabulary()?;
        let think = tokenizer.inner.token_to_id(THINK).filter(|_| opening == Opening::Either);
        let reasons = opening == Opening::Reasoning || think.is_some();
        let later = grammar.compile(&format!("{} ({start})", if reasons { GAP } else { "" }), &vocabulary)?;
        let at_once = match (opening, think) {
            (Opening::Reasoning, _) => None,
            (_, Some(_)) => Some((grammar.compile(start, &vocabulary)?, think)),
            (_, None) => Some((later.clone(), None)),
        };
        let first = if at_once.is_some() { Part::Held } else { Part::Reasoning };
        Ok(Self { vocabulary, first, later, at_once, openers: Vec::new(), lets_go: false, may_end_in_reasoning: false })
    }

    /// Holds the answer to the expression `start` from the first of these `openers` on.
    pub fn from_opener(
        grammar: &Grammar,
        start: &str,
        openers: Vec<String>,
        opening: Opening,
        tokenizer: &Tokenizer,
    ) -> Result<Self> {
        let vocabulary = tokenizer.vocabulary()?;
        let later = grammar.compile(start, &vocabulary)?;
        let first = if opening == Opening::Reasoning { Part::Reasoning } else { Part::Start };
        Ok(Self { vocabulary, first, later, at_once: None, openers, lets_go: false, may_end_in_reasoning: false })
    }

    /// The part that free `text` leads to from `part`. With it comes the end of the text that the grammar must match,
    /// or else that may be the start of a marker.
    fn scan<'t>(&self, mut part: Part, mut text: &'t [u8]) -> (Part, &'t [u8]) {
        if part == Part::Start {
            text = text.trim_ascii_start();
            part = if text.starts_with(THINK.as_bytes()) { Part::Reasoning } else { Part::Answer };
            if part == Part::Answer && THINK.as_bytes().starts_with(text) {
                return (Part::Start, text);
            }
        }
        if part == Part::Reasoning {
            let rest = from_marker(text, &[END_THINK]);
            let Some(answer) = rest.strip_prefix(END_THINK.as_bytes()) else { return (part, rest) };
            if self.openers.is_empty() {
                return (Part::Held, answer);
            }
            text = answer;
        }
        let rest = from_marker(text, &self.openers);
        let is_opened = self.openers.iter().any(|opener| rest.starts_with(opener.as_bytes()));
        (if is_opened { Part::Held } else { Part::Answer }, rest)
    }
}

/// `text` from its first marker on, counting one that is cut short by its end.
fn from_marker<'t>(text: &'t [u8], markers: &[impl AsRef<str>]) -> &'t [u8] {
    let agrees = |rest: &[u8], marker: &str| rest.iter().zip(marker.bytes()).all(|(&own, other)| own == other);
    let mut tags = (0..text.len()).filter(|&at| text[at] == b'<').map(|at| &text[at..]);
    tags.find(|rest| markers.iter().any(|marker| agrees(rest, marker.as_ref()))).unwrap_or_default()
}

/// One sequence's place in a [`Plan`].
pub struct Guide {
    plan: Arc<Plan>,
    part: Part,
    /// The end of the free text, if it may be the start of a marker.
    pending: Vec<u8>,
    /// Its own copy of the plan's grammar, made when it is first needed, so that waiting sequences stay small.
    matcher: Option<Matcher>,
    has_started: bool,
    /// Why the last mask could not be computed.
    failure: Option<Error>,
}

impl Guide {
    pub fn new(Constraint(plan): &Constraint) -> Self {
        Self {
            plan: plan.clone(),
            part: plan.first,
            pending: Vec::new(),
            matcher: None,
            has_started: false,
            failure: None,
        }
    }

    /// A bit for each token that may come next, or no words if all may. Unless it `may_end`, end tokens are left out
    /// while there are others. If this fails, so does the next [`advance`](Self::advance).
    pub fn mask(&mut self, may_end: bool) -> Vec<u32> {
        let mask = if self.part == Part::Held { self.held_mask(may_end).map(Some) } else { self.free_mask(may_end) };
        let mask = mask.unwrap_or_else(|error| {
            self.failure = Some(error);
            None
        });
        mask.map_or_else(Vec::new, |mask| mask.as_slice().to_vec())
    }

    fn held_mask(&mut self, may_end: bool) -> Result<SimpleVob> {
        let plan = self.plan.clone();
        let Vocabulary { size, end_tokens, .. } = &*plan.vocabulary;
        let mut mask = self.matcher().compute_mask_or_eos().map_err(failed)?;
        let is_complete = mask.is_allowed(*size);
        mask.disallow_token(*size);
        let end_tokens = end_tokens.iter().filter(|&id| id < size);
        end_tokens.clone().for_each(|&id| mask.disallow_token(id));
        if is_complete && (may_end || mask.is_zero()) {
            end_tokens.for_each(|&id| mask.allow_token(id));
        }
        self.think_token().into_iter().for_each(|id| mask.allow_token(id));
        Ok(mask)
    }

    /// A token that completes a marker may go on past it, with text that the grammar would not take.
    fn free_mask(&mut self, may_end: bool) -> Result<Option<SimpleVob>> {
        let plan = self.plan.clone();
        let vocabulary = &plan.vocabulary;
        let may_end = may_end && (self.part != Part::Reasoning || plan.may_end_in_reasoning);
        let mut banned = if may_end { Vec::new() } else { vocabulary.end_tokens.clone() };
        let mut text = self.pending.clone();
        for &id in &vocabulary.closers {
            text.truncate(self.pending.len());
            text.extend(vocabulary.bytes(id));
            if let (Part::Held, rest) = plan.scan(self.part, &text) {
                let ids = vocabulary.trie().greedy_tokenize(rest);
                if self.matcher().validate_tokens(&ids).map_err(failed)? < ids.len() {
                    banned.push(id);
                }
            }
        }
        Ok((!banned.is_empty()).then(|| {
            let mut mask = SimpleVob::alloc_ones(vocabulary.size as usize);
            banned.into_iter().filter(|&id| id < vocabulary.size).for_each(|id| mask.disallow_token(id));
            mask
        }))
    }

    /// Takes the token that was chosen. Returns whether the grammar is complete, so that the text ends.
    pub fn advance(&mut self, id: u32) -> Result<bool> {
        self.failure.take().map_or(Ok(()), Err)?;
        let plan = self.plan.clone();
        if self.think_token() == Some(id) {
            self.part = Part::Reasoning;
            self.matcher = None;
            self.has_started = true;
            return Ok(false);
        }
        self.has_started = true;
        if self.is_end_token(id) {
            return Ok(self.part == Part::Held);
        }
        let mut ids = vec![id];
        if self.part != Part::Held {
            let text = [&std::mem::take(&mut self.pending), plan.vocabulary.bytes(id)].concat();
            let (part, rest) = plan.scan(self.part, &text);
            self.part = part;
            if part != Part::Held {
                self.pending = rest.to_vec();
                return Ok(false);
            }
            ids = plan.vocabulary.trie().greedy_tokenize(rest);
        }
        let matcher = self.matcher();
        matcher.consume_tokens(&ids).map_err(failed)?;
        if !(plan.lets_go && matcher.is_accepting().map_err(failed)?) {
            return Ok(matcher.is_stopped());
        }
        self.part = Part::Answer;
        self.matcher = None;
        self.pending = from_marker(plan.vocabulary.bytes(id), &plan.openers).to_vec();
        Ok(false)
    }

    pub fn is_end_token(&self, id: u32) -> bool {
        self.plan.vocabulary.end_tokens.contains(&id)
    }

    /// The token that may open the reasoning now, in place of the first of a held answer.
    fn think_token(&self) -> Option<u32> {
        self.plan.at_once.as_ref().filter(|_| !self.has_started)?.1
    }

    fn matcher(&mut self) -> &mut Matcher {
        let at_once = self.plan.at_once.as_ref().filter(|_| !self.has_started);
        self.matcher.get_or_insert_with(|| at_once.map_or(&self.plan.later, |(matcher, _)| matcher).deep_clone())
    }
}

fn failed(error: impl std::fmt::Display) -> Error {
    Error::Constraint(format!("the constraint could not be followed: {}", cause(&error)))
}
