//! Conversations that keep their state.

use std::fs;

use burn::tensor::DType::F32;
use burn_moe::chat::{Chat, ChatTemplate, Message};
use burn_moe::{Cancel, FinishReason, Model, Tokenizer};

use crate::support::{On, fixture};

fn load(on: &On, name: &str) -> (Model, Tokenizer) {
    (on.load(&fixture(name), F32), Tokenizer::load(fixture(name)).unwrap())
}

fn new_chat<'m>(model: &'m Model, tokenizer: &'m Tokenizer) -> Chat<'m> {
    let template = ChatTemplate::new(&fs::read_to_string(fixture("chat/template.jinja")).unwrap(), tokenizer).unwrap();
    let mut chat = Chat::with_template(model, tokenizer, template, 400).unwrap();
    chat.max_tokens = 6;
    chat
}

/// Says `text`, checks the reply against that of a conversation with no state, and returns the tokens reused.
#[track_caller]
fn say_as_if_cold(chat: &mut Chat, model: &Model, tokenizer: &Tokenizer, text: &str) -> usize {
    let mut cold = new_chat(model, tokenizer);
    (cold.messages, cold.options) = (chat.messages.clone(), chat.options.clone());
    let expected: Vec<_> = cold.say(text).unwrap().map(Result::unwrap).collect();
    let reply = chat.say(text).unwrap();
    let reused = reply.reused_tokens();
    assert_eq!(reply.map(Result::unwrap).collect::<Vec<_>>(), expected);
    assert_eq!(chat.messages, cold.messages);
    reused
}

fn each_turn_reuses_the_last_and_equals_a_cold_one(on: &On) {
    for (name, thinking) in [("qwen3_5_moe", true), ("qwen3_moe", false)] {
        let (model, tokenizer) = load(on, name);
        let mut chat = new_chat(&model, &tokenizer);
        // The template drops the reasoning of earlier turns, so the state has to go back.
        chat.options.thinking = Some(thinking);
        let reused = ["One", "Two", "Three"].map(|text| say_as_if_cold(&mut chat, &model, &tokenizer, text));
        assert!(reused[0] == 0 && reused[1] > 0 && reused[2] > reused[1], "{reused:?}");

        chat.messages.insert(0, Message::new("system", "Be brief."));
        assert_eq!(say_as_if_cold(&mut chat, &model, &tokenizer, "Four"), 0);
    }
}

tests!(each_turn_reuses_the_last_and_equals_a_cold_one on [cpu_native | gpu_native]);

#[test]
fn a_conversation_outlives_a_reply_that_is_cancelled_dropped_or_refused() {
    let ((model, tokenizer), cancel) = (load(&On::cpu_native(), "qwen3_5_moe"), Cancel::default());
    let mut chat = new_chat(&model, &tokenizer);
    chat.cancel = Some(cancel.clone());

    cancel.cancel();
    let mut reply = chat.say("One").unwrap();
    assert!(reply.next().is_none());
    assert_eq!(reply.finish_reason(), Some(FinishReason::Cancelled));
    cancel.reset();
    chat.say("Two").unwrap().take(1).for_each(|piece| drop(piece.unwrap()));

    let refusal = chat.say(&"🦀".repeat(100)).err().unwrap().to_string();
    assert!(refusal.contains("more than the context of 400") && chat.messages.len() == 4, "{refusal}");
    assert!(say_as_if_cold(&mut chat, &model, &tokenizer, "Three") > 0);
}
