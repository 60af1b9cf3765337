//! The engine as applications hold it.

use std::sync::{Arc, Mutex, mpsc};

use burn::tensor::DType::F32;
use burn_moe::chat::{ChatTemplate, Message, Piece, TemplateOptions};
use burn_moe::engine::{Engine, EngineOptions, Event, Prompt, Reply, Request};
use burn_moe::{Error, FinishReason, Sampling, Tokenizer};

use crate::support::{Copy, On, Reference, assert_close, fixture};

const NAME: &str = "qwen3_5_moe";

fn engine(sequences: usize) -> Engine {
    engine_on(&On::cpu_native(), sequences)
}

fn engine_on(on: &On, sequences: usize) -> Engine {
    let tokenizer = Tokenizer::load(fixture(NAME)).unwrap();
    let source = std::fs::read_to_string(fixture("chat/template.jinja")).unwrap();
    let template = ChatTemplate::new(&source, &tokenizer).unwrap();
    let options = EngineOptions::default().with_sequences(sequences).with_context(512);
    Engine::with_template(on.load(&fixture(NAME), F32), tokenizer, template, &options).unwrap()
}

pub fn whole(reply: burn_moe::Result<Reply>) -> burn_moe::Result<Event> {
    reply?.try_fold(Event::default(), |mut whole, event| {
        whole.append(event?);
        Ok(whole)
    })
}

/// The fixture's prompt, and transformers' continuation.
fn greedy() -> (Request, Vec<u32>) {
    let Reference { ids, greedy_ids, .. } = Reference::of(&fixture(NAME));
    (Request::tokens(ids).with_max_tokens(12).with_sampling(&Sampling::default()), greedy_ids)
}

#[tokio::test]
async fn tasks_and_threads_share_an_engine() {
    fn is_shareable(_: &(impl Send + Sync + Clone)) {}
    let engine = engine(2);
    is_shareable(&engine);
    let (request, expected) = greedy();
    let tasks = [(); 3].map(|()| tokio::spawn(engine.submit(request.clone()).unwrap().whole()));
    let text = engine.tokenizer().decode(&expected).unwrap();
    // The replies outlive the last handle.
    let blocking = std::thread::spawn(move || whole(engine.submit(request)));
    let mut replies = vec![blocking.join().unwrap().unwrap()];
    for task in tasks {
        replies.push(task.await.unwrap().unwrap());
    }
    for reply in replies {
        assert_eq!((&reply.ids, reply.text(), reply.finish), (&expected, text.clone(), Some(FinishReason::Length)));
        assert_eq!([reply.usage.prompt_tokens, reply.usage.completion_tokens], [40, 12]);
    }
}

#[test]
fn dropping_a_reply_cancels_it() {
    let engine = engine(1);
    // The processor holds the engine at its first token until the reply has been dropped.
    let (reached, started) = mpsc::channel();
    let (resume, resumed) = mpsc::channel::<()>();
    let resumed = Mutex::new(resumed);
    let endless = Request::tokens([1]).with_processor(move |_, logits| {
        logits[298..].fill(f32::NEG_INFINITY);
        reached.send(()).unwrap();
        let _ = resumed.lock().unwrap().recv();
    });
    let reply = engine.submit(endless).unwrap();
    started.recv().unwrap();
    drop(reply);
    drop(resume);
    let (request, expected) = greedy();
    assert_eq!(whole(engine.submit(request)).unwrap().ids, expected);
    assert_eq!(started.iter().count(), 0);
}

#[test]
fn a_processor_steers_or_fails_only_its_own_request() {
    let (request, expected) = greedy();
    let seen = Arc::new(Mutex::new(Vec::new()));
    let noted = seen.clone();
    let steered = request.clone().with_max_tokens(3).with_processor(move |ids, logits| {
        *noted.lock().unwrap() = ids[40..].to_vec();
        logits[ids.len()] = 1e6;
    });
    let panicking = request.clone().with_processor(|_, _| panic!("no such rule"));
    let mut replies = engine(3).submit_all([steered, panicking, request]).unwrap().into_iter().map(|it| whole(Ok(it)));
    assert_eq!(replies.next().unwrap().unwrap().ids, [40, 41, 42]);
    assert_eq!(*seen.lock().unwrap(), [40, 41]);
    assert_eq!(replies.next().unwrap().unwrap_err().to_string(), "the logits processor failed: no such rule");
    assert_eq!(replies.next().unwrap().unwrap().ids, expected);
}

fn later_turns_and_other_conversations_reuse_a_recurrent_state(on: &On) {
    let engine = engine_on(on, 8);
    let mut options = TemplateOptions::default();
    options.thinking = Some(true);
    let ask = |messages: &[Message], salt: &str| {
        let mut request = Request::new(Prompt::Messages(messages.to_vec(), options.clone())).with_max_tokens(2);
        request.logprobs = Some(0);
        request.cache_salt = salt.into();
        whole(engine.submit(request)).unwrap()
    };
    let length = |text: &str| engine.tokenizer().encode(text, false).unwrap().len();
    let system = Message::new("system", "Answer in one short sentence.");
    let mut messages = vec![system.clone(), Message::new("user", "One 🦀")];
    let first = ask(&messages, "");
    assert!(first.usage.cached_tokens == 0 && matches!(first.pieces[0], Piece::Reasoning(_)), "{first:?}");

    // The template drops the reasoning, so the second turn parts from the first where the assistant's turn opens.
    messages.extend([first.message(), Message::new("user", "Two")]);
    let opening = "system:\nAnswer in one short sentence.<|im_end|>\nuser:\n";
    let other = [system, Message::new("user", "Else")];
    for (messages, cached) in
        [(&messages[..], length(&format!("{opening}One 🦀<|im_end|>\n"))), (&other, length(opening) - 1)]
    {
        let (warm, cold) = (ask(messages, ""), ask(messages, &format!("{cached}")));
        assert_eq!([warm.usage.cached_tokens, cold.usage.cached_tokens], [cached, 0]);
        assert_eq!(warm.ids, cold.ids);
        let scores = |reply: &Event| reply.logprobs.iter().map(|score| score.logprob).collect::<Vec<_>>();
        assert_close(&scores(&warm), &scores(&cold));
    }
    // On a GPU, the second turn's state was saved from a fork in the pass that also read the rest of its prompt.
    messages.extend([Message::new("assistant", "Yes"), Message::new("user", "Three")]);
    let (warm, cold) = (ask(&messages, ""), ask(&messages, "last"));
    let since = "assistant:\nYes<|im_end|>\nuser:\nThree<|im_end|>\nassistant:\n<think>\n";
    assert_eq!(warm.usage.prompt_tokens - warm.usage.cached_tokens, length(since));
    assert_close(&[warm.logprobs[0].logprob], &[cold.logprobs[0].logprob]);
}

tests!(later_turns_and_other_conversations_reuse_a_recurrent_state on [cpu_native | gpu_native]);

#[test]
fn a_request_that_does_not_suit_is_refused_with_all_of_its_group() {
    let engine = engine(1);
    let refusal = |request| engine.submit_all([Request::tokens([1]), request]).err().unwrap();
    assert!(matches!(refusal(Request::tokens([1; 512])), Error::ContextFull { tokens: 512, context: 512, .. }));
    assert_eq!(refusal(Request::tokens([323])).to_string(), "the token id 323 is outside the vocabulary of 323");
    assert_eq!(refusal(Request::text("")).to_string(), "the prompt is empty");
    assert!(refusal(Request::chat([Message::new("system", "a")])).to_string().contains("Nobody has asked"));
}

#[test]
fn a_prompt_that_meets_nan_leaves_no_prefix_behind() {
    let Reference { ids, greedy_ids, .. } = Reference::of(&fixture("qwen3_moe"));
    let bad = (0..298).find(|id| !ids.contains(id) && !greedy_ids.contains(id)).unwrap();
    let folder = Copy::of("qwen3_moe").edit_tensors(|tensors| {
        let table = &mut tensors.get_mut("model.embed_tokens.weight").unwrap().bytes;
        let row = table.len() / 323;
        table.chunks_mut(row).nth(bad as usize).unwrap().fill(0xff);
    });
    let model = On::cpu_native().load(&folder, F32);
    let engine = Engine::new(model, Tokenizer::load(&*folder).unwrap(), &EngineOptions::default()).unwrap();
    // The first pass ends after the bad token, and before the prompt does.
    let poisoned = [&ids[..], &[bad], &[1; 600]].concat();
    assert!(whole(engine.submit(Request::tokens(poisoned))).unwrap_err().to_string().contains("not finite"));
    let request = Request::tokens(ids).with_max_tokens(12).with_sampling(&Sampling::default());
    assert_eq!(whole(engine.submit(request)).unwrap().ids, greedy_ids);
}
