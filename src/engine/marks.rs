//! Where in a conversation's prompt the recurrent state is worth saving.

use super::Sequence;
use super::prefixes::Keep;
use crate::Tokenizer;
use crate::chat::{ChatTemplate, Message, TemplateOptions};

/// The most tokens that a character spans.
const CHARACTER_TOKENS: usize = 4;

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
        let closed = TemplateOptions { generation_prompt: false, continue_final_message: false, ..options.clone() };
        let Ok(text) = template.render(messages, options) else { return };
        // Tokenising the other prompt would take as long again, so tokens are counted back from this one's end.
        let parting = |messages: &[Message]| {
            let other = template.render(messages, &closed).unwrap_or_default();
            let mut rest = text.len() - text.bytes().zip(other.bytes()).take_while(|(own, other)| own == other).count();
            let mut length = self.ids.len();
            while rest > 0 && length > 0 {
                // A character's bytes may lie in several tokens, which alone each decode to U+FFFD.
                let decoded = (1..=CHARACTER_TOKENS.min(length)).find_map(|count| {
                    let text = tokenizer.decode(&self.ids[length - count..length]).ok()?;
                    (count == CHARACTER_TOKENS || !text.starts_with(char::REPLACEMENT_CHARACTER))
                        .then_some((count, text))
                });
                let Some((count, decoded)) = decoded else { return 0 };
                rest = rest.saturating_sub(decoded.len());
                length -= count;
            }
            length.min(self.reusable().len())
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
