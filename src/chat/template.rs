use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use burn_moe_checkpoint::one_line;
use minijinja::syntax::SyntaxConfig;
use minijinja::{Environment, ErrorKind, Value};

use super::deadline::Deadline;
use super::{Json, Message, python};
use crate::{Error, Result, Tokenizer};

/// A name with no extension, so nothing is escaped.
const NAME: &str = "chat";
/// A unit pays for one instruction or for 64 bytes, so this bounds both time and memory (to 256 MB).
const FUEL: u64 = 4_000_000;
/// For the work that minijinja charges no fuel for, such as adding a list to itself again and again.
const MAX_TIME: Duration = Duration::from_millis(1500);
const MAX_RECURSION: usize = 200;
/// Published templates are under 20 KiB.
const MAX_SOURCE: usize = 1 << 20;
/// Far more than any context holds.
const MAX_BYTES: usize = 16 << 20;

/// What a template is told, besides the messages.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TemplateOptions {
    /// The tools that the model may call, each `{"type": "function", "function": {"name": …, "parameters": …}}`.
    pub tools: Vec<Json>,
    /// Sets `enable_thinking`. `None` leaves it to the template.
    pub thinking: Option<bool>,
    /// Whether the text ends by opening the assistant's turn. On by default.
    pub generation_prompt: bool,
    /// Any other variables, such as Granite's `documents`.
    pub variables: BTreeMap<String, Json>,
}

impl Default for TemplateOptions {
    fn default() -> Self {
        Self { tools: Vec::new(), thinking: None, generation_prompt: true, variables: BTreeMap::new() }
    }
}

/// A Jinja template that turns messages into a prompt, as transformers' `apply_chat_template` does.
///
/// A template comes with a model's files, so it is not trusted: it reads nothing but its variables and the clock,
/// and one that does not end is an error.
///
/// ```
/// use burn_moe::Tokenizer;
/// use burn_moe::chat::{ChatTemplate, Message, TemplateOptions};
///
/// let tokenizer = Tokenizer::load("tests/fixtures/qwen3")?;
/// let template = ChatTemplate::new("{{ messages[0].content.upper() + eos_token }}", &tokenizer)?;
/// assert_eq!(template.render(&[Message::new("user", "Hi")], &TemplateOptions::default())?, "HI<|im_end|>");
/// # Ok::<(), burn_moe::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct ChatTemplate {
    environment: Arc<Environment<'static>>,
    deadline: Arc<Deadline>,
    /// What errors call it.
    title: String,
}

impl ChatTemplate {
    /// The model's own template.
    pub fn of(tokenizer: &Tokenizer) -> Result<Self> {
        let absent = || Error::Template("the model has no chat template, so it can only continue a text".into());
        let (source, file) = tokenizer.chat_template.as_ref().ok_or_else(absent)?;
        Self::compile(source, tokenizer, format!("the chat template in {}", file.display()))
    }

    /// Compiles `source`, with the tokenizer's `bos_token`, `eos_token`, `pad_token` and `unk_token`.
    pub fn new(source: &str, tokenizer: &Tokenizer) -> Result<Self> {
        Self::compile(source, tokenizer, "the chat template".into())
    }

    fn compile(source: &str, tokenizer: &Tokenizer, title: String) -> Result<Self> {
        if source.len() > MAX_SOURCE {
            return Err(Error::Template(format!("{title} has {} bytes, more than {MAX_SOURCE}", source.len())));
        }
        let (mut environment, failed) = (Environment::new(), |error| failed(&title, &error));
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build().map_err(failed)?);
        environment.set_fuel(Some(FUEL));
        environment.set_recursion_limit(MAX_RECURSION);
        python::install(&mut environment);
        for (name, token) in tokenizer.named_tokens() {
            environment.add_global(format!("{name}_token"), token.as_str());
        }
        // Jinja reads every line ending as `\n`.
        environment.add_template_owned(NAME, source.replace("\r\n", "\n")).map_err(failed)?;
        Ok(Self { environment: Arc::new(environment), deadline: Arc::new(Deadline::new(MAX_TIME)), title })
    }

    /// The prompt. It has the tokens that start a text already, so encode it without `add_special`.
    pub fn render(&self, messages: &[Message], options: &TemplateOptions) -> Result<String> {
        let mut variables = BTreeMap::from([("documents", Value::from(()))]);
        variables.extend(options.variables.iter().map(|(name, value)| (name.as_str(), value.0.clone())));
        variables.extend(options.thinking.map(|thinking| ("enable_thinking", Value::from(thinking))));
        let tools: Value = options.tools.iter().map(|tool| tool.0.clone()).collect();
        variables.insert("tools", if options.tools.is_empty() { Value::from(()) } else { tools });
        variables.insert("messages", messages.iter().map(Message::to_value).collect());
        variables.insert("add_generation_prompt", Value::from(options.generation_prompt));

        let (title, environment, variables) = (&self.title, self.environment.clone(), Value::from_pairs(variables));
        let ended = self.deadline.run(move || environment.get_template(NAME)?.render(variables));
        let rendered = ended.map_err(|cause| Error::Template(format!("{title} failed: {cause}")))?;
        let text = rendered.map_err(|error| failed(title, &error))?;
        if text.len() > MAX_BYTES {
            return Err(Error::Template(format!("{title} wrote {} bytes, more than {MAX_BYTES}", text.len())));
        }
        Ok(text)
    }
}

fn failed(title: &str, error: &minijinja::Error) -> Error {
    let cause = match (error.kind(), error.detail()) {
        (ErrorKind::OutOfFuel, _) => "it passed the limit on its steps and memory".to_owned(),
        (ErrorKind::InvalidOperation, Some(detail)) => detail.to_owned(),
        (kind, Some(detail)) => format!("{kind}: {detail}"),
        (kind, None) => kind.to_string(),
    };
    let place = error.line().map(|line| format!(" at line {line}")).unwrap_or_default();
    Error::Template(format!("{title} failed{place}: {}", one_line(&cause)))
}
