//! Where in a conversation's prompt the recurrent state is worth saving.

use super::Sequence;
use super::prefixes::{Keep, shared_length};
use crate::Tokenizer;
use crate::chat::{ChatTemplate, Message, TemplateOptions};

impl Sequence {
    /// Marks where later prompts will part from this one, which `template` made of these messages.
    ///
    /// Templates drop the reasoning of earlier turns, so the next turn parts before the assistant's turn opens, and not
    /// after the reply. Another conversation parts where the user's first message starts.
    pub fn mark_turns(
        &mut self,
        template: &ChatTemplate,
        messages: &[Message],
        options: &TemplateOptions,
        tokenizer: &Tokenizer,
    ) {
        let closed = TemplateOptions { generation_prompt: false, ..options.clone() };
        let parting = |messages: &[Message]| {
            template.render_ids(messages, &closed, tokenizer).map_or(0, |ids| shared_length(&ids, self.reusable()))
        };
        let Some((last, earlier)) = messages.split_last() else { return };
        let mut marks = vec![(parting(messages), if last.role == "user" { Keep::Turn } else { Keep::Spare })];

        let is_first_turn = earlier.iter().all(|message| matches!(&*message.role, "system" | "developer"));
        if is_first_turn && !(earlier.is_empty() && options.tools.is_empty()) {
            // The last token that these share may join with the start of another message.
            let other = [earlier, &[Message::new(last.role.as_str(), "\u{fffd}")]].concat();
            marks.push((parting(&other).saturating_sub(1), Keep::Shared));
        }
        self.marks = marks;
    }
}
