//! What a reply is held to: a format, and tool calls in the model's own form.

use std::sync::Arc;

use super::call_grammar::{CallForm, Tool};
use super::calls::END_CALL;
use super::{ChatTemplate, Json};
use crate::constraint::{Grammar, Opening, Plan};
use crate::reasoning::{END_THINK, opens_reasoning};
use crate::{Constraint, Error, Format, Result, Tokenizer};

/// The most tools whose schemas are compiled one by one, to find those that cannot be enforced.
const MAX_TRIED_TOOLS: usize = 256;

/// Whether a reply calls tools.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum ToolChoice {
    /// The model decides.
    #[default]
    Auto,
    /// The reply is one call or more.
    Required,
    /// The reply is one call of the function with this name.
    Function(String),
}

/// What a reply must be, after any reasoning.
///
/// By default it is free, but a call that it opens is held to a well-formed call of one of the tools. With any other
/// rule, or a tool that says `"strict": true`, arguments follow their schemas too.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ReplyRules {
    /// The form of the answer. With tools, a reply is either such an answer or calls.
    pub format: Option<Format>,
    /// Whether it must call a tool.
    pub tool_choice: ToolChoice,
    /// Whether it may have several calls. On by default.
    pub parallel_calls: bool,
}

impl Default for ReplyRules {
    fn default() -> Self {
        Self { format: None, tool_choice: ToolChoice::Auto, parallel_calls: true }
    }
}

impl ReplyRules {
    /// The constraint on the reply to `prompt`, which `template` has rendered with these `tools`. `None` if the reply
    /// is free. Fails if the format, or the schema of a strict tool, cannot be enforced.
    pub fn compile(
        &self,
        prompt: &[u32],
        tools: &[Json],
        template: &ChatTemplate,
        tokenizer: &Tokenizer,
    ) -> Result<Option<Constraint>> {
        let tools = self.callable(tools)?;
        if tools.is_empty() && self.format.is_none() {
            return Ok(None);
        }
        let opening = match tokenizer.ending(prompt)? {
            ending if opens_reasoning(&ending) => Opening::Reasoning,
            ending if ending.trim_end().ends_with(END_THINK) => Opening::Answer,
            _ => Opening::Either,
        };
        let form = template.call_form();
        let plan = if *self == Self::default() && tools.iter().all(|tool| !tool.strict) {
            // Nothing was asked for, so nothing is refused.
            form.and_then(|form| well_formed(form, &tools, opening, tokenizer).ok())
        } else {
            let form = form.unwrap_or(CallForm::Object);
            Some(match self.exact(form, &tools, opening, tokenizer) {
                Err(_) if tools.iter().any(|tool| !tool.strict) => self.loosened(form, tools, opening, tokenizer),
                plan => plan,
            }?)
        };
        Ok(plan.map(|plan| Constraint(Arc::new(plan))))
    }

    /// The tools that the choice leaves.
    fn callable(&self, tools: &[Json]) -> Result<Vec<Tool>> {
        let mut tools: Vec<Tool> = tools.iter().filter_map(Tool::of).collect();
        let problem = match &self.tool_choice {
            ToolChoice::Auto => return Ok(tools),
            ToolChoice::Required => "a call is required, but there are no tools".to_owned(),
            ToolChoice::Function(name) => {
                tools.retain(|tool| tool.name == *name);
                format!("the function {name:?} is not among the tools")
            }
        };
        if tools.is_empty() { Err(Error::Constraint(problem)) } else { Ok(tools) }
    }

    /// [`exact`](Self::exact), with as much of each schema as can be enforced, unless its tool is strict.
    fn loosened(&self, form: CallForm, mut tools: Vec<Tool>, opening: Opening, tokenizer: &Tokenizer) -> Result<Plan> {
        let alone = Self { tool_choice: ToolChoice::Required, ..Self::default() };
        let compiles = |tool: &Tool| alone.exact(form, std::slice::from_ref(tool), Opening::Answer, tokenizer).is_ok();
        for tool in tools.iter_mut().filter(|tool| !tool.strict).take(MAX_TRIED_TOOLS) {
            let [exact, simpler, any] = tool.ever_looser();
            *tool = [exact, simpler].into_iter().find(compiles).unwrap_or(any);
        }
        self.exact(form, &tools, opening, tokenizer).or_else(|_| {
            // Together they may still be too large.
            for tool in tools.iter_mut().filter(|tool| !tool.strict) {
                [_, _, *tool] = tool.ever_looser();
            }
            self.exact(form, &tools, opening, tokenizer)
        })
    }

    fn exact(&self, form: CallForm, tools: &[Tool], opening: Opening, tokenizer: &Tokenizer) -> Result<Plan> {
        let mut grammar = Grammar::default();
        let is_optional = self.tool_choice == ToolChoice::Auto;
        let several = self.parallel_calls && !matches!(self.tool_choice, ToolChoice::Function(_));
        let after_text = is_optional && self.format.is_none();
        let mut alternatives = Vec::new();
        if let Some(format) = self.format.as_ref().filter(|_| is_optional) {
            alternatives.push(grammar.format(format)?);
        }
        if !tools.is_empty() {
            alternatives.push(form.calls(&mut grammar, tools, several, after_text)?);
        }
        let start = alternatives.join(" | ");
        if !after_text {
            return Plan::whole(&grammar, &start, opening, tokenizer);
        }
        // The grammar bans those that it does not start with, so that no call gets past it in another form.
        let forms = [CallForm::Tagged, CallForm::List].into_iter().flat_map(|form| form.openers(tools));
        Plan::from_opener(&grammar, &start, forms.chain([END_CALL.to_owned()]).collect(), opening, tokenizer)
    }
}

/// Holds each call that a reply opens until it closes, and leaves its arguments and the text around it alone.
fn well_formed(form: CallForm, tools: &[Tool], opening: Opening, tokenizer: &Tokenizer) -> Result<Plan> {
    let mut grammar = Grammar::default();
    let start = form.well_formed(&mut grammar, tools)?;
    let mut plan = Plan::from_opener(&grammar, &start, form.openers(tools), opening, tokenizer)?;
    plan.lets_go = form != CallForm::List;
    plan.may_end_in_reasoning = true;
    Ok(plan)
}
