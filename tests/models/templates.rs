//! Chat templates against transformers. `tools/make_chat_cases.py` writes the cases.

use std::collections::BTreeMap;
use std::fs;

use burn_moe::chat::{ChatTemplate, Json, Message, TemplateOptions};
use burn_moe::{Error, Tokenizer};
use serde::Deserialize;

use crate::support::{Copy, data, fixture};

#[derive(Deserialize)]
struct Case {
    name: String,
    /// With a tool call's arguments as a JSON string, where transformers was given the object.
    messages: Vec<Message>,
    #[serde(default)]
    tools: Vec<Json>,
    thinking: Option<bool>,
    #[serde(default)]
    closed: bool,
    text: String,
    hashes: BTreeMap<String, String>,
}

impl Case {
    fn all() -> Vec<Self> {
        burn_moe_checkpoint::read_json(&fixture("chat/cases.json")).unwrap()
    }

    fn render(&self, template: &ChatTemplate) -> String {
        let mut options = TemplateOptions::default();
        (options.tools, options.thinking) = (self.tools.clone(), self.thinking);
        options.generation_prompt = !self.closed;
        let today = jiff::ZonedDateTime::now().strftime("%B %d, %Y").to_string();
        template.render(&self.messages, &options).unwrap().replace(&today, "TODAY")
    }
}

fn compile(source: &str) -> burn_moe::Result<ChatTemplate> {
    ChatTemplate::new(source, &Tokenizer::load(fixture("qwen3")).unwrap())
}

fn own_source() -> String {
    fs::read_to_string(fixture("chat/template.jinja")).unwrap()
}

fn check_hashes(model: &str, template: &ChatTemplate) {
    for case in Case::all() {
        let text = case.render(template);
        let fnv1a = text
            .bytes()
            .fold(0xcbf2_9ce4_8422_2325, |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3));
        assert_eq!(format!("{fnv1a:016x}"), case.hashes[model], "{model}, {}:\n{text}", case.name);
    }
}

#[test]
fn a_template_that_needs_python_gives_what_transformers_gives() {
    for source in [own_source(), own_source().replace('\n', "\r\n")] {
        let template = compile(&source).unwrap();
        for case in Case::all() {
            assert_eq!(case.render(&template), case.text, "{}", case.name);
        }
    }
}

#[test]
#[ignore = "needs BURN_MOE_DATA"]
fn published_templates_give_what_transformers_gives() {
    for model in ["qwen3", "qwen35", "deepseek"] {
        let source = fs::read_to_string(data().join(format!("text/{model}-chat-template.jinja"))).unwrap();
        check_hashes(model, &compile(&source).unwrap());
    }
}

#[cfg(feature = "hub")]
#[test]
#[ignore = "needs the default model"]
fn granites_template_gives_what_transformers_gives() {
    use burn_moe::hub::{self, Files};

    let folder = hub::fetch("ibm-granite/granite-3.1-1b-a400m-instruct", Files::Tokenizer, |_| ()).unwrap();
    check_hashes("granite", &ChatTemplate::of(&Tokenizer::load(folder).unwrap()).unwrap());
}

#[test]
fn strftime_now_writes_the_date() {
    assert_eq!(Case::all()[0].render(&compile("{{ strftime_now('%B %d, %Y') }}").unwrap()), "TODAY");
}

#[track_caller]
fn refusal(source: &str) -> String {
    let rendered = compile(source).and_then(|template| template.render(&[], &TemplateOptions::default()));
    let Err(Error::Template(message)) = rendered else { panic!("{source} was not refused") };
    assert!(!message.contains('\n'), "{message}");
    message
}

#[test]
fn a_failure_names_its_cause_and_its_line() {
    assert_eq!(refusal(&own_source()), "the chat template failed at line 10: Nobody has asked anything.");
    assert!(refusal("\n{% if %}").contains("at line 2: syntax error"));
    assert!(refusal("{% include 'Cargo.toml' %}").contains("not found"));
    let absent = ChatTemplate::of(&Tokenizer::load(fixture("qwen3")).unwrap()).unwrap_err();
    assert!(absent.to_string().contains("no chat template"));
}

#[test]
fn an_endless_template_is_an_error() {
    let forever = |body: &str| {
        let (start, end) = ("{% for _ in range(9999) %}".repeat(3), "{% endfor %}".repeat(3));
        ["{% set it = namespace(text='a') %}", &start, body, &end].concat()
    };
    let sources = [
        forever(""),
        forever("{{ 'a' * 9999 }}"),
        forever("{% set it.text = it.text + it.text %}"),
        "{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}".to_owned(),
        ["{% set it = [1] %}", &"{% set it = [it, it] %}".repeat(60), "{{ it | tojson }}"].concat(),
    ];
    for source in sources {
        let copy = Copy::of("qwen3");
        fs::write(copy.join("chat_template.jinja"), source).unwrap();
        let template = ChatTemplate::of(&Tokenizer::load(&*copy).unwrap()).unwrap();
        let message = template.render(&[], &TemplateOptions::default()).unwrap_err().to_string();
        // On a busy machine, time may run out before the fuel does.
        let causes = ["chat_template.jinja failed at line 1", "chat_template.jinja failed: it did not end"];
        assert!(causes.iter().any(|cause| message.contains(cause)), "{message}");
    }
    assert!(refusal("{% set n = 300000000 %}{{ 'a' * n }}").contains("limit on its steps and memory"));
    assert!(refusal(&" ".repeat(2 << 20)).contains("more than 1048576"));
    assert!(refusal(&format!("{{{{ {} }}}}", "(".repeat(9999))).contains("syntax error"));
}
