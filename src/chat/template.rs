use std::borrow::Cow;
use std::collections::BTreeMap;

use burn_moe_checkpoint::one_line;
use minijinja::{ErrorKind, Value};

use super::call_grammar::CallForm;
use super::marks::Marks;
use super::program::Program;
use super::{Json, Message};
use crate::contain::contain;
use crate::{Error, Result, Tokenizer};

/// The most bytes in a template's source. Published templates are under 20 KiB.
const MAX_SOURCE: usize = 1 << 20;
/// The most bytes in a rendered prompt: far more than any context holds.
const MAX_BYTES: usize = 16 << 20;

/// What a template is told, besides the messages.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct TemplateOptions {
    /// The tools that the model may call, each `{"type": "function", "function": {"name": …, "parameters": …}}`.
    pub tools: Vec<Json>,
    /// Sets `enable_thinking`. `None` leaves it to the template.
    pub thinking: Option<bool>,
    /// Whether the text ends by opening the assistant's turn. On by default.
    pub generation_prompt: bool,
    /// Whether the text ends inside the last message instead, so that the model goes on with it.
    pub continue_final_message: bool,
    /// Any other variables, such as Granite's `documents`.
    pub variables: BTreeMap<String, Json>,
}

impl Default for TemplateOptions {
    fn default() -> Self {
        Self {
            tools: Vec::new(),
            thinking: None,
            generation_prompt: true,
            continue_final_message: false,
            variables: BTreeMap::new(),
        }
    }
}

/// A Jinja template that turns messages into a prompt, as transformers' `apply_chat_template` does.
///
/// A template comes with a model's files, so it is not trusted: it reads nothing but its variables and the clock,
/// and its steps and memory are limited. Renders share nothing, so one that fails leaves the others alone.
///
/// ```
/// use burn_moe::Tokenizer;
/// use burn_moe::chat::{ChatTemplate, Message, TemplateOptions};
///
/// let tokenizer = Tokenizer::load("tests/fixtures/qwen3")?;
/// let template = ChatTemplate::new("{{ messages[0].content.upper() + eos_token }}", &tokenizer)?;
/// let (messages, options) = ([Message::new("user", "Hi")], TemplateOptions::default());
/// assert_eq!(template.render(&messages, &options)?, "HI<|im_end|>");
/// assert_eq!(template.render_ids(&messages, &options, &tokenizer)?, [39, 40, 299]);
/// # Ok::<(), burn_moe::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct ChatTemplate {
    default: Variant,
    /// The template for conversations with tools, or why it does not compile, which matters only to those.
    tool_use: Option<std::result::Result<Variant, String>>,
    /// The name and text of each token variable, such as `bos_token`.
    named_tokens: Vec<(String, String)>,
}

#[derive(Clone, Debug)]
struct Variant {
    program: Program,
    /// The template's name in error messages.
    title: String,
    call_form: Option<CallForm>,
}

impl ChatTemplate {
    /// The model's own template. If the model also has one named `tool_use`, that renders conversations with tools.
    pub fn of(tokenizer: &Tokenizer) -> Result<Self> {
        let absent = || Error::Template("the model has no chat template, so it can only continue a text".into());
        let (source, file) = tokenizer.chat_template.as_ref().ok_or_else(absent)?;
        let default = Variant::new(source, format!("the chat template in {}", file.display()))?;
        let tool_use = tokenizer.tool_template.as_ref().map(|(source, file)| {
            let title = format!("the tool_use template in {}", file.display());
            Variant::new(source, title).map_err(|error| error.to_string())
        });
        Ok(Self { tool_use, ..Self::with_default(default, tokenizer) })
    }

    /// Compiles `source`, with the tokenizer's `bos_token`, `eos_token`, `pad_token` and `unk_token`.
    pub fn new(source: &str, tokenizer: &Tokenizer) -> Result<Self> {
        Ok(Self::with_default(Variant::new(source, "the chat template".into())?, tokenizer))
    }

    fn with_default(default: Variant, tokenizer: &Tokenizer) -> Self {
        let named = tokenizer.named_tokens().iter().map(|(name, text)| (format!("{name}_token"), text.clone()));
        Self { default, tool_use: None, named_tokens: named.collect() }
    }

    /// The prompt as text, in which a control token inside a message looks like one of the template's. Give a model
    /// [`render_ids`](Self::render_ids) instead.
    pub fn render(&self, messages: &[Message], options: &TemplateOptions) -> Result<String> {
        self.prompt(messages, options, None)
    }

    /// The prompt as ids, ready for the model. As in transformers, only the template adds a token that starts a text.
    ///
    /// Control tokens such as `<|im_end|>` come only from the template. In any string of `messages` or `options` they
    /// are encoded as ordinary text, so a message cannot end its turn or forge another. Added tokens that are not
    /// special, such as `<think>`, are tokens everywhere.
    pub fn render_ids(
        &self,
        messages: &[Message],
        options: &TemplateOptions,
        tokenizer: &Tokenizer,
    ) -> Result<Vec<u32>> {
        let marks = Marks::new(tokenizer.control_tokens());
        let marked = self.prompt(messages, options, Some(&marks))?;
        let (text, controls) = marks.remove(&marked);
        tokenizer.encode_with_controls(&text, &controls)
    }

    /// How the model writes tool calls, if the template shows it.
    pub(super) fn call_form(&self) -> Option<CallForm> {
        self.tool_use.as_ref().and_then(|variant| variant.as_ref().ok()).unwrap_or(&self.default).call_form
    }

    fn prompt(&self, messages: &[Message], options: &TemplateOptions, marks: Option<&Marks>) -> Result<String> {
        let mut messages = self.with_one_system_message(messages, options);
        if !options.continue_final_message {
            return self.run(&messages, options, marks);
        }
        // The space after the number shows whether the template trims a message.
        let end = format!("{:039}", rand::random::<u128>());
        messages.to_mut().last_mut().into_iter().for_each(|last| last.content.push_str(&format!("{end} ")));
        let text = self.run(&messages, &TemplateOptions { generation_prompt: false, ..options.clone() }, marks)?;
        let dropped = || Error::Template("the final message cannot be continued, since the template drops it".into());
        let (before, after) = text.split_once(&end).ok_or_else(dropped)?;
        Ok(if after.starts_with(' ') { before } else { before.trim_end() }.to_owned())
    }

    /// `messages`, with the leading system and developer messages joined if the template would refuse or drop any.
    fn with_one_system_message<'m>(&self, messages: &'m [Message], options: &TemplateOptions) -> Cow<'m, [Message]> {
        let count = messages.iter().take_while(|message| matches!(&*message.role, "system" | "developer")).count();
        let (leading, rest) = messages.split_at(count);
        let is_usual = count <= 1 && leading.iter().all(|message| message.role == "system");
        if is_usual || self.shows_all(leading, options) {
            return Cow::Borrowed(messages);
        }
        let texts: Vec<&str> = leading.iter().map(|message| message.content.as_str()).collect();
        let joined = Message::new("system", texts.join("\n\n"));
        Cow::Owned(std::iter::once(joined).chain(rest.iter().cloned()).collect())
    }

    /// Whether the template shows messages with the roles of `leading`, in order, when a user's message follows them.
    fn shows_all(&self, leading: &[Message], options: &TemplateOptions) -> bool {
        let label = |index: usize| format!("(probe {index})");
        let mut probe: Vec<Message> =
            leading.iter().enumerate().map(|(index, message)| Message::new(&*message.role, label(index))).collect();
        probe.push(Message::new("user", "?"));
        let Ok(text) = self.run(&probe, options, None) else { return false };
        (0..leading.len()).try_fold(0usize, |start, index| Some(start + text[start..].find(&label(index))?)).is_some()
    }

    fn run(&self, messages: &[Message], options: &TemplateOptions, marks: Option<&Marks>) -> Result<String> {
        let variant = match &self.tool_use {
            Some(variant) if !options.tools.is_empty() => variant.as_ref().map_err(|it| Error::Template(it.clone()))?,
            _ => &self.default,
        };
        let mut variables = BTreeMap::from([("documents", Value::from(()))]);
        for (name, text) in &self.named_tokens {
            let text = marks.map_or_else(|| text.clone(), |marks| marks.on_text(text));
            variables.insert(name.as_str(), Value::from(text));
        }
        variables.extend(options.variables.iter().map(|(name, value)| (name.as_str(), value.0.clone())));
        variables.extend(options.thinking.map(|thinking| ("enable_thinking", Value::from(thinking))));
        let tools: Value = options.tools.iter().map(|tool| tool.0.clone()).collect();
        variables.insert("tools", if options.tools.is_empty() { Value::from(()) } else { tools });
        variables.insert("messages", messages.iter().map(Message::to_value).collect());
        variables.insert("add_generation_prompt", Value::from(options.generation_prompt));
        variant.run(Value::from_pairs(variables), marks)
    }
}

impl Variant {
    fn new(source: &str, title: String) -> Result<Self> {
        if source.len() > MAX_SOURCE {
            return Err(Error::Template(format!("{title} has {} bytes, more than {MAX_SOURCE}", source.len())));
        }
        let program = Program::new(source).map_err(|error| failed(&title, &error, None))?;
        Ok(Self { program, title, call_form: CallForm::of(source) })
    }

    fn run(&self, variables: Value, marks: Option<&Marks>) -> Result<String> {
        let title = &self.title;
        let ended = contain(|| self.program.run(variables, marks));
        let rendered = ended.map_err(|cause| Error::Template(format!("{title} failed: {cause}")))?;
        let text = rendered.map_err(|error| failed(title, &error, marks))?;
        if text.len() > MAX_BYTES {
            return Err(Error::Template(format!("{title} wrote {} bytes, more than {MAX_BYTES}", text.len())));
        }
        Ok(text)
    }
}

fn failed(title: &str, error: &minijinja::Error, marks: Option<&Marks>) -> Error {
    let mut cause = match (error.kind(), error.detail()) {
        (ErrorKind::OutOfFuel, _) => "it passed the limit on its steps and memory".to_owned(),
        (ErrorKind::InvalidOperation, Some(detail)) => detail.to_owned(),
        (kind, Some(detail)) => format!("{kind}: {detail}"),
        (kind, None) => kind.to_string(),
    };
    if let Some(marks) = marks {
        cause = marks.remove(&cause).0;
    }
    let place = error.line().map(|line| format!(" at line {line}")).unwrap_or_default();
    Error::Template(format!("{title} failed{place}: {}", one_line(&cause)))
}
