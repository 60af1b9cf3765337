//! Quoted figures are from transformers 5.27.1 on the fixtures, in F32 with eager attention. It ran each window
//! and each choice as a whole sequence of its own, and the log-softmax was F64.

use std::fs;
use std::ops::ControlFlow;

use burn::tensor::DType::F32;
use burn_moe::eval::{self, EvalOptions, Item, ItemFile, Progress};
use burn_moe::{Error, Logits, Model, Session, Tokenizer};
use serde_json::{Value, json};

use crate::support::{Copy, FIXTURES, On, Reference, fixture};

fn go_on(_: Progress) -> ControlFlow<()> {
    ControlFlow::Continue(())
}

fn load(name: &str) -> Model {
    On::cpu_native().load(&fixture(name), F32)
}

/// All fixtures share it, and their prompt.
fn tokenizer() -> Tokenizer {
    Tokenizer::load(fixture("qwen3")).unwrap()
}

fn prompt() -> Vec<u32> {
    Reference::of(&fixture("qwen3")).ids
}

#[track_caller]
fn assert_near(found: f64, expected: f64) {
    assert!((found - expected).abs() < 2e-3, "{found}, not {expected}");
}

#[track_caller]
fn assert_error<T>(result: burn_moe::Result<T>, part: &str) {
    let Err(error) = result else { panic!("no error for: {part}") };
    let message = error.to_string();
    assert!(message.contains(part) && !message.contains('\n'), "{message}");
}

#[test]
fn perplexity_and_its_error_are_those_of_the_reference_logits() {
    for name in FIXTURES {
        let Reference { ids, logits, .. } = Reference::of(&fixture(name));
        let loss = |(row, &next): (&[f32], &u32)| {
            row.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln() - f64::from(row[next as usize])
        };
        let losses: Vec<f64> = logits.chunks(323).zip(&ids[1..]).map(loss).collect();
        let mean = losses.iter().sum::<f64>() / 39.0;
        let variance = losses.iter().map(|loss| (loss - mean).powi(2)).sum::<f64>() / 38.0;

        let found = eval::perplexity(&load(name), &ids, &EvalOptions::default(), go_on).unwrap();
        assert_near(found.perplexity.value.ln(), mean);
        assert_near(found.perplexity.standard_error.unwrap() / found.perplexity.value, (variance / 39.0).sqrt());
        assert_eq!((found.windows.tokens, found.experts), (39, None));
    }
}

#[test]
fn each_window_scores_the_tokens_that_it_adds() {
    let model = load("qwen3_5_moe");
    // The third has no overlap, and one token left over. The fourth takes two chunks of logits.
    for (repeats, window, stride, count, tokens, loss) in [
        (1, 16, 6, 5, 39, 7.33565),
        (1, 16, 15, 3, 39, 7.79953),
        (1, 13, 13, 3, 36, 7.59624),
        (8, 512, 256, 1, 319, 8.02878),
    ] {
        let options = EvalOptions::default().with_windows(window, stride);
        let found = eval::perplexity(&model, &prompt().repeat(repeats), &options, go_on).unwrap();
        assert_eq!((found.windows.count, found.windows.tokens), (count, tokens));
        assert_near(found.perplexity.value.ln(), loss);
    }
}

#[test]
fn kl_is_weighted_by_the_reference_and_zero_between_equals() {
    let (qwen, granite) = (load("qwen3_moe"), load("granite_moe"));
    let kl = |model, reference| eval::kl(model, reference, &prompt(), &EvalOptions::default(), go_on).unwrap();
    let found = kl(&qwen, &granite);
    assert_near(found.kl.value, 4.3396);
    assert_near(found.kl.standard_error.unwrap(), 0.1517);
    assert_near(found.perplexity.value.ln(), 8.8094);
    assert_near(found.reference_perplexity.value.ln(), 8.06459);
    assert_eq!(found.top1_agreement.value, 0.0);
    assert_near(kl(&granite, &qwen).kl.value, 4.1417);
    let same = kl(&qwen, &qwen);
    assert_eq!((same.kl.value, same.top1_agreement.value), (0.0, 1.0));
}

#[test]
fn kl_refuses_another_vocabulary_or_tokenisation() {
    let smaller = Copy::of("qwen3").edit_json("config.json", |config| config["vocab_size"] = 320.into());
    let smaller = smaller.edit_tensors(|tensors| {
        let table = tensors.get_mut("model.embed_tokens.weight").unwrap();
        table.bytes.truncate(table.bytes.len() / 323 * 320);
        table.shape[0] = 320;
    });
    let reference = On::cpu_native().load(&smaller, F32);
    let result = eval::kl(&load("qwen3"), &reference, &prompt(), &EvalOptions::default(), go_on);
    assert_error(result, "the model has 323 tokens, and the reference has 320");

    let unmerged = Copy::of("qwen3").edit_json("tokenizer.json", |it| it["model"]["merges"] = json!([]));
    let unmerged = Tokenizer::load(unmerged.path()).unwrap();
    assert_error(eval::encode_for_both("1 the", &tokenizer(), &unmerged), "differently, from token 2");
}

/// A context, its choices, the answer, and the log-likelihoods under `qwen3_5_moe`.
type Case = (&'static str, &'static [&'static str], usize, &'static [f64]);

/// Among them: a context that ends in a space, an empty one, and choices of one token.
const CASES: [Case; 5] = [
    ("The router sends a", &[" token", " vector to the experts", " layer"], 0, &[-10.9478, -51.2235, -33.4342]),
    (
        "The other experts ",
        &["rest until then", "read", "add the vectors to the stream", "x"],
        2,
        &[-60.8637, -26.4326, -94.9324, -17.016],
    ),
    ("", &["The router", "Attention"], 1, &[-26.961, -60.625]),
    ("Each expert returns", &[" a", " the"], 1, &[-7.2532, -6.2727]),
    ("and the layer adds", &[" the vectors", " z"], 0, &[-35.3506, -18.0944]),
];

fn items() -> Vec<Item> {
    let tokenizer = tokenizer();
    CASES
        .iter()
        .map(|&(context, choices, answer, _)| Item::new(&tokenizer, context, choices, answer).unwrap())
        .collect()
}

#[test]
fn choices_score_as_they_do_alone_however_they_are_batched() {
    let model = load("qwen3_5_moe");
    // With 100 items together, the choices of one turn take several chunks of logits.
    for (count, sequences) in [(5, 1), (5, 2), (5, 16), (100, 100)] {
        let items: Vec<Item> = items().into_iter().cycle().take(count).collect();
        let found = eval::choice(&model, &items, &EvalOptions::default().with_sequences(sequences), go_on).unwrap();
        assert_eq!((found.accuracy.value, found.normalized_accuracy.value), (0.4, 0.8));
        assert_eq!(found.log_likelihoods.len(), count);
        for (scores, case) in found.log_likelihoods.iter().zip(CASES.iter().cycle()) {
            assert_eq!(scores.len(), case.3.len());
            scores.iter().zip(case.3).for_each(|(&found, &expected)| assert_near(found, expected));
        }
    }
}

fn scores(model: &Model, items: &[Item]) -> Vec<Vec<f64>> {
    eval::choice(model, items, &EvalOptions::default(), go_on).unwrap().log_likelihoods
}

fn item_file(text: &str) -> ItemFile {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(file.path(), text).unwrap();
    ItemFile::read(file.path()).unwrap()
}

#[test]
fn one_space_parts_a_context_from_its_choice_unless_a_delimiter_is_given() {
    let (model, tokenizer) = (load("qwen3_5_moe"), tokenizer());
    let bare = ["token", "vector to the experts", "layer"];
    let items = [
        Item::new(&tokenizer, "The router sends a", &bare, 0),
        Item::new(&tokenizer, "The router sends a ", &bare, 0),
        Item::new(&tokenizer, "The router sends a", &[" token", "vector to the experts", " layer"], 0),
        Item::delimited(&tokenizer, "The router sends a", " ", &bare, 0),
    ];
    for found in scores(&model, &items.map(Result::unwrap)) {
        found.iter().zip(CASES[0].3).for_each(|(&found, &expected)| assert_near(found, expected));
    }

    // The delimiter and the choice make " token".
    let row = json!({ "context": "The router sends a", "choices": ["ken"], "answer": 0 });
    let items = item_file(&row.to_string()).with_delimiter(" to").items(&tokenizer).unwrap();
    assert_near(scores(&model, &items)[0][0], CASES[0].3[0]);
    // Each digit is a token, and so is a space before one.
    assert_eq!(Item::new(&tokenizer, "1", &["2"], 0).unwrap().length(), 3);
    assert_eq!(Item::delimited(&tokenizer, "1", "", &["2"], 0).unwrap().length(), 2);
}

/// The prompts are those of lm-evaluation-harness's tasks `hellaswag`, `arc_easy` and `mmlu`, with no examples.
#[test]
fn rows_of_benchmarks_get_the_harness_prompts_as_lines_or_as_an_array() {
    let (model, tokenizer) = (load("qwen3"), tokenizer());
    let about = "The following are multiple choice questions (with answers) about high school physics.";
    let with_subject = format!("{about}\n\nWhich?\nA. up\nB. down\nAnswer:");
    let cases: [(Value, &str, [&str; 2], usize); 7] = [
        (
            json!({ "ctx": "The router", "endings": ["reads", "rests"], "label": "1" }),
            "The router",
            ["reads", "rests"],
            1,
        ),
        (
            json!({
                "activity_label": "Home", "ctx_a": "[header] How to rest [title] Sit down.", "ctx_b": "then YOU",
                "ctx": "[header] How to rest [title] Sit down. then YOU", "endings": ["[step] read.", "add"], "label": 0,
            }),
            "Home: How to rest. Sit down. Then you",
            [" read.", "add"],
            0,
        ),
        (
            json!({ "question": "Which?", "choices": { "text": ["up", "down"], "label": ["A", "B"] }, "answerKey": "B" }),
            "Question: Which?\nAnswer:",
            ["up", "down"],
            1,
        ),
        (
            json!({ "question": "Which?", "choices": { "text": ["up", "down"], "label": ["1", "2"] }, "answerKey": "1" }),
            "Question: Which?\nAnswer:",
            ["up", "down"],
            0,
        ),
        (
            json!({ "question": "Which?", "choices": { "text": ["up", "down"] }, "answerKey": "B" }),
            "Question: Which?\nAnswer:",
            ["up", "down"],
            1,
        ),
        (
            json!({ "subject": "high_school_physics", "question": " Which? ", "choices": ["up", "down"], "answer": 1.0 }),
            with_subject.as_str(),
            ["A", "B"],
            1,
        ),
        (
            json!({ "question": "Which?", "choices": ["up", "down"], "answer": "A" }),
            "Which?\nA. up\nB. down\nAnswer:",
            ["A", "B"],
            0,
        ),
    ];
    let measure = |items: &[Item]| {
        let found = eval::choice(&model, items, &EvalOptions::default(), go_on).unwrap();
        (found.log_likelihoods, found.accuracy.value, found.normalized_accuracy.value)
    };
    for (row, context, choices, answer) in cases {
        let expected = measure(&[Item::delimited(&tokenizer, context, " ", &choices, answer).unwrap()]);
        for text in [row.to_string(), format!("\u{feff}\n[{row:#}]\n")] {
            assert_eq!(measure(&item_file(&text).items(&tokenizer).unwrap()), expected, "{text}");
        }
    }
}

#[test]
fn an_error_in_an_item_file_shows_its_place_and_the_expected_shape() {
    let good = r#"{"context": "a", "choices": ["b"], "answer": 0}"#;
    let second = format!(r#"[{good}, {{"context": "a"}}, {good}]"#);
    let unclosed = format!("[{good}");
    for (text, problem, shape) in [
        (r#"{"goal": "a", "sol1": "b"}"#, "line 1: expected", r#"MMLU's {"question""#),
        (r#"{"ctx": "a", "endings": ["b"], "label": ""}"#, r#"`label` is """#, r#"HellaSwag's {"ctx""#),
        (r#"{"question": "a", "choices": {"text": ["b"], "label": ["A"]}, "answerKey": "E"}"#, "labels no", "ARC's {"),
        (r#"{"question": "a", "choices": "b", "answer": 0}"#, "choices: invalid type", "MMLU's {"),
        (second.as_str(), "item 2: missing field `choices`", r#"expected {"context""#),
        (unclosed.as_str(), "EOF while parsing a list", r#"an array of {"context""#),
        ("[]", "at least one item", r#"an array of {"context""#),
    ] {
        let message = item_file(text).items(&tokenizer()).unwrap_err().to_string();
        assert!(message.contains(problem) && message.contains(shape), "{message}");
    }
}

/// At one standard error, Wilson's interval for 8 of 8 runs from 8/9 to 1.
#[test]
fn answers_that_are_all_right_or_all_wrong_still_have_an_error() {
    let model = load("qwen3_5_moe");
    for (answer, expected) in [(0, "1.0000 ± 0.1111"), (1, "0.0000 ± 0.1111")] {
        let items = vec![Item::new(&tokenizer(), CASES[0].0, CASES[0].1, answer).unwrap(); 8];
        assert_eq!(
            eval::choice(&model, &items, &EvalOptions::default(), go_on).unwrap().accuracy.to_string(),
            expected
        );
    }
}

#[test]
fn a_text_of_many_chunks_has_the_ids_of_its_parts() {
    // No token spans a special one, so each copy of the prompt has its reference ids.
    let part = fs::read_to_string(fixture("qwen3").join("prompt.txt")).unwrap() + "<|im_end|>";
    let copies = (200 << 10) / part.len();
    let expected = [prompt(), vec![299]].concat().repeat(copies);
    assert!(eval::encode_for_both(&part.repeat(copies), &tokenizer(), &tokenizer()).unwrap() == expected);

    let unmerged = Copy::of("qwen3").edit_json("tokenizer.json", |it| it["model"]["merges"] = json!([]));
    let unmerged = Tokenizer::load(unmerged.path()).unwrap();
    let result = eval::encode_for_both(&("1".repeat(70_000) + " the"), &tokenizer(), &unmerged);
    assert_error(result, "differently, from token 70001");
}

#[test]
fn a_context_is_computed_once_for_all_its_choices() {
    let found = eval::choice(&load("qwen3_moe"), &items()[..1], &EvalOptions::default().with_experts(), go_on).unwrap();
    // 7 tokens of context, and choices of 1, 6 and 4 whose last tokens are not fed. Each goes to 2 experts.
    assert_eq!(found.experts.unwrap().layers[0].counts.iter().sum::<u64>(), 2 * (7 + 5 + 3));
}

/// The top 2 of the router's logits in layer 1 of `qwen3_moe`, over all but the last token of the prompt.
const COUNTS: [u64; 16] = [2, 20, 9, 0, 3, 2, 1, 0, 1, 17, 15, 0, 1, 1, 5, 1];

fn a_session_counts_the_routers_choices_even_when_it_decodes(on: &On) {
    let (model, ids) = (on.load(&fixture("qwen3_moe"), F32), prompt());
    let mut session = Session::new(&model, 1, 40).unwrap();
    session.feed(&[(0, &ids[..1])], Logits::Last).unwrap();
    assert!(session.expert_use().layers.is_empty());

    session.reset(0).unwrap();
    session.count_experts(true);
    for part in [&ids[..1], &ids[1..38], &ids[38..39]] {
        session.feed(&[(0, part)], Logits::Last).unwrap();
    }
    session.count_experts(false);
    session.feed(&[(0, &ids[39..])], Logits::Last).unwrap();
    let [layer] = session.expert_use().layers.as_slice() else { panic!("only one layer is sparse") };
    assert_eq!((layer.layer, layer.unused()), (1, 3));
    assert_eq!(layer.counts, COUNTS);
    assert_near(layer.peak(), 20.0 * 16.0 / 78.0);
    assert_near(layer.evenness(), 0.727);
}

tests!(a_session_counts_the_routers_choices_even_when_it_decodes on [cpu_native cpu_composable | gpu_native]);

#[test]
fn overlapping_windows_count_each_token_once_in_each_sparse_layer() {
    let options = EvalOptions::default().with_windows(16, 6).with_experts();
    let sparse: [(&str, &[usize], u64); 4] =
        [("granite_moe", &[0, 1], 3), ("qwen3_5_moe", &[0, 1, 2], 2), ("deepseek_v2", &[1], 4), ("qwen3", &[], 0)];
    for (name, layers, top_k) in sparse {
        let experts = eval::perplexity(&load(name), &prompt(), &options, go_on).unwrap().experts.unwrap();
        assert_eq!(experts.layers.iter().map(|layer| layer.layer).collect::<Vec<_>>(), layers);
        assert!(experts.layers.iter().all(|layer| layer.counts.iter().sum::<u64>() == 39 * top_k), "{name}");

        let image = experts.heat_map("<b> & \0");
        assert!(image.contains(">&lt;b&gt; &amp;  </text>"), "{image}");
        let cells: usize = experts.layers.iter().map(|layer| layer.counts.len()).sum();
        assert_eq!((image.matches(", expert ").count(), image.contains("no experts")), (cells, cells == 0));
    }
}

#[test]
fn progress_reaches_its_total_and_can_cancel() {
    let (model, options, mut seen) = (load("qwen3"), EvalOptions::default().with_windows(16, 15), Vec::new());
    let note = |progress: Progress| {
        seen.push((progress.done, progress.total));
        ControlFlow::Continue(())
    };
    eval::perplexity(&model, &prompt(), &options, note).unwrap();
    assert_eq!(seen, [(0, 39), (15, 39), (30, 39), (39, 39)]);

    let stop = |progress: Progress| if progress.done > 0 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) };
    assert!(matches!(eval::perplexity(&model, &prompt(), &options, stop), Err(Error::Cancelled)));
    assert!(matches!(eval::choice(&model, &items(), &options.with_sequences(2), stop), Err(Error::Cancelled)));
}

#[test]
fn bad_requests_and_nan_logits_are_named() {
    let (model, ids, options) = (load("qwen3"), prompt(), EvalOptions::default());
    for (window, stride, part) in
        [(1, 1, "at least 2"), (4097, 1, "context of 4096"), (8, 0, "stride is 0"), (8, 9, "stride is 9")]
    {
        assert_error(eval::perplexity(&model, &ids, &options.clone().with_windows(window, stride), go_on), part);
    }
    assert_error(eval::perplexity(&model, &[1], &options, go_on), "this has 1");
    assert_error(eval::perplexity(&model, &[1, 323], &options, go_on), "the token id 323");
    assert_eq!(eval::perplexity(&model, &[1, 2], &options, go_on).unwrap().perplexity.standard_error, None);
    assert_error(eval::choice(&model, &[], &options, go_on), "no items");
    assert_error(eval::choice(&model, &items(), &options.clone().with_sequences(0), go_on), "from 1 to 256");
    assert_error(Item::delimited(&tokenizer(), " th", "", &["e"], 0), "adds no token");

    let damaged = Copy::of("qwen3").edit_tensors(|all| all.get_mut("model.norm.weight").unwrap().bytes.fill(0xff));
    let damaged = On::cpu_native().load(&damaged, F32);
    assert_error(eval::perplexity(&damaged, &ids, &options, go_on), "the model gave NaN");
    assert_error(eval::kl(&model, &damaged, &ids, &options, go_on), "the reference model gave NaN");
    assert_error(eval::choice(&damaged, &items()[..1], &options, go_on), "logits for item 1");
}

#[test]
fn a_text_loses_its_mark_carriage_returns_and_outer_blank_lines() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let read = |bytes: &[u8]| {
        fs::write(file.path(), bytes).unwrap();
        eval::read_text(file.path())
    };
    assert_eq!(read(b"\xef\xbb\xbfa\r\n\r\nb\r\n").unwrap(), "a\n\nb");
    assert_eq!(read(b"\n \t\r\n  a\n \nb \n\t\n").unwrap(), "  a\n \nb");
    assert_error(read(b"a\nb\xe9\n"), "line 2 is not UTF-8");
    assert_error(read(b"\xef\xbb\xbf\r\n"), "the file is empty");
}
