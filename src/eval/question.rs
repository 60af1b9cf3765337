//! The shapes in which multiple-choice items are exported. A benchmark's row gets the zero-shot prompt of
//! lm-evaluation-harness's task for it, so that the figures compare.

use burn_moe_common::config::parse;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::{Error, Result};

/// An item of no particular benchmark, as errors show it.
pub const SHAPE: &str = r#"{"context": "…", "choices": ["…", "…"], "answer": 0}"#;
const HELLASWAG: &str = r#"HellaSwag's {"ctx": "…", "endings": ["…", "…"], "label": "0"}"#;
const ARC: &str = r#"ARC's {"question": "…", "choices": {"text": ["…", "…"], "label": ["A", "B"]}, "answerKey": "A"}"#;
const MMLU: &str = r#"MMLU's {"question": "…", "choices": ["…", "…"], "answer": 0}"#;

const LETTERS: &str = "ABCDEFGHIJKLMNOPQRSTUVWXYZ";

/// A multiple-choice item before it is tokenised.
pub struct Question {
    pub context: String,
    /// What goes between the context and a choice. `None` is a space where there is none.
    pub delimiter: Option<&'static str>,
    pub choices: Vec<String>,
    pub answer: usize,
}

/// A row's question, or what is wrong with the row.
type Reading = std::result::Result<Question, String>;

impl Question {
    /// Reads a row of any shape, which its keys tell. An error shows that shape.
    pub fn from_json(row: &Value) -> Result<Self> {
        let has = |key: &str| row.get(key).is_some();
        let (reading, shape) = if has("context") {
            (plain(row), SHAPE)
        } else if has("ctx") || has("endings") {
            (hellaswag(row), HELLASWAG)
        } else if has("answerKey") || row["choices"].is_object() {
            (arc(row), ARC)
        } else if has("question") {
            (mmlu(row), MMLU)
        } else {
            return Err(Error::Input(format!("expected {SHAPE}, {HELLASWAG}, {ARC} or {MMLU}")));
        };
        reading.map_err(|problem| Error::Input(format!("{problem}; expected {shape}")))
    }
}

fn fields<T: DeserializeOwned>(row: &Value) -> std::result::Result<T, String> {
    parse(row).map_err(|error| error.to_string())
}

fn index(value: &Value) -> Option<usize> {
    parse(value).ok()
}

/// 0 for `A`, 1 for `B`, and so on.
fn letter_index(text: &str) -> Option<usize> {
    LETTERS.find(text).filter(|_| text.len() == 1)
}

fn plain(row: &Value) -> Reading {
    #[derive(Deserialize)]
    struct Row {
        context: String,
        choices: Vec<String>,
    }

    let Row { context, choices } = fields(row)?;
    let answer = row.get("answer").ok_or("missing field `answer`")?;
    let answer = index(answer).ok_or_else(|| format!("`answer` is {answer}, but must be an integer from 0"))?;
    Ok(Question { context, delimiter: None, choices, answer })
}

fn hellaswag(row: &Value) -> Reading {
    #[derive(Deserialize)]
    struct Row {
        activity_label: Option<String>,
        ctx: Option<String>,
        ctx_a: Option<String>,
        ctx_b: Option<String>,
        endings: Vec<String>,
        label: Value,
    }

    let Row { activity_label, ctx, ctx_a, ctx_b, endings, label } = fields(row)?;
    let halves = ctx_a.zip(ctx_b).map(|(first, second)| format!("{first} {}", capitalised(&second)));
    let text = halves.or(ctx).ok_or("missing field `ctx`")?;
    let activity = activity_label.map(|activity| activity + ": ").unwrap_or_default();
    let answer = index(&label).or_else(|| label.as_str()?.parse().ok());
    Ok(Question {
        context: without_markup(&format!("{activity}{text}")),
        // Removing markup can leave a space at either end, and the harness adds its own all the same.
        delimiter: Some(" "),
        choices: endings.iter().map(|ending| without_markup(ending)).collect(),
        answer: answer.ok_or_else(|| format!("`label` is {label}, but must be an index from 0"))?,
    })
}

/// `text` with its first character in upper case and the rest in lower case.
fn capitalised(text: &str) -> String {
    let (first, rest) = text.split_at(text.ceil_char_boundary(1));
    first.to_uppercase() + &rest.to_lowercase()
}

/// `text` without WikiHow's tags, such as `[header]` and `[step]`. A `[title]` ends a sentence.
fn without_markup(text: &str) -> String {
    let mut plain = String::new();
    for line in text.trim().replace(" [title]", ". ").split_inclusive('\n') {
        let mut rest = line;
        while let Some((before, tag)) = rest.split_once('[')
            && let Some((_, after)) = tag.split_once(']')
        {
            plain.push_str(before);
            rest = after;
        }
        plain.push_str(rest);
    }
    plain.replace("  ", " ")
}

fn arc(row: &Value) -> Reading {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Row {
        question: String,
        choices: Choices,
        answer_key: String,
    }

    #[derive(Deserialize)]
    struct Choices {
        text: Vec<String>,
        label: Option<Vec<String>>,
    }

    let Row { question, choices, answer_key } = fields(row)?;
    let answer = match &choices.label {
        Some(labels) => labels.iter().position(|label| *label == answer_key),
        // ARC labels choices with letters, or with numbers from 1.
        None => letter_index(&answer_key).or_else(|| answer_key.parse::<usize>().ok()?.checked_sub(1)),
    };
    let answer = answer.ok_or_else(|| format!("`answerKey` is {answer_key:?}, which labels no choice"))?;
    Ok(Question { context: format!("Question: {question}\nAnswer:"), delimiter: None, choices: choices.text, answer })
}

/// Reads an MMLU row. The choices are listed in the context, and what is scored is their letters.
fn mmlu(row: &Value) -> Reading {
    #[derive(Deserialize)]
    struct Row {
        subject: Option<String>,
        question: String,
        choices: Vec<String>,
        answer: Value,
    }

    let Row { subject, question, choices, answer } = fields(row)?;
    let found = index(&answer).or_else(|| letter_index(answer.as_str()?));
    let answer = found.ok_or_else(|| format!("`answer` is {answer}, but must be an integer from 0 or a letter"))?;
    let letters = LETTERS.get(..choices.len()).ok_or("there are more choices than letters")?;

    let mut context = String::new();
    if let Some(subject) = subject.filter(|subject| !subject.is_empty()) {
        let subject = subject.replace('_', " ");
        context = format!("The following are multiple choice questions (with answers) about {subject}.\n\n");
    }
    context.push_str(question.trim());
    context.extend(letters.chars().zip(&choices).map(|(letter, choice)| format!("\n{letter}. {choice}")));
    context.push_str("\nAnswer:");
    Ok(Question { context, delimiter: None, choices: letters.chars().map(String::from).collect(), answer })
}
