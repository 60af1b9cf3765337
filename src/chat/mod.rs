//! Conversations.
//!
//! [`Chat`] is all that most applications need. Its parts serve those that drive a [`Session`](crate::Session)
//! themselves: a [`ChatTemplate`] turns [`Message`]s into a prompt, and a [`ReplyParser`] splits what comes back.

mod call_grammar;
mod calls;
mod conversation;
mod fuel;
mod json;
mod marks;
mod message;
mod parser;
mod program;
mod python;
mod rules;
mod schema;
mod tagged;
mod tagged_grammar;
mod template;

pub(crate) use calls::MARKERS;
pub use conversation::{Chat, Reply};
pub use json::Json;
pub use message::{Message, ToolCall};
pub use parser::{Piece, ReplyParser};
pub use rules::{ReplyRules, ToolChoice};
pub use template::{ChatTemplate, TemplateOptions};
