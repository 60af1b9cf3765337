//! Chat templates against transformers. `tools/make_chat_cases.py` writes the cases.

use std::collections::BTreeMap;
use std::fs;

use burn_moe::chat::{ChatTemplate, Json, Message, TemplateOptions};
use burn_moe::{Error, Tokenizer};
use serde::Deserialize;
use serde_json::json;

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
        let text = template.render(&self.messages, &options).unwrap();
        let tokenizer = Tokenizer::load(fixture("qwen3")).unwrap();
        let ids = template.render_ids(&self.messages, &options, &tokenizer).unwrap();
        assert_eq!(ids, tokenizer.encode(&text, false).unwrap(), "{}", self.name);
        text.replace(&today, "TODAY")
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
    // Sixty steps that each double what `it` stands for.
    let doubling = |step: &str| format!("{{% set it = [1] %}}{}", format!("{{% set it = {step} %}}").repeat(60));
    let sources = [
        forever(""),
        forever("{{ 'a' * 9999 }}"),
        forever("{% set it.text = it.text + it.text %}"),
        doubling("it + it"),
        doubling("[it, it]"),
        doubling("dict(a=it, b=it)"),
        "{{ [1] * 9999 * 9999 == [1] * 9999 * 9999 }}".to_owned(),
        "{% set n = 300000000 %}{{ 'a' * n }}".to_owned(),
    ];
    for source in sources {
        let message = refusal(&source);
        assert!(message.contains("at line 1: it passed the limit on its steps and memory"), "{source}: {message}");
    }
    assert!(refusal("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}").contains("recursion"));
}

#[test]
fn a_cycle_that_would_never_be_freed_is_an_error() {
    assert!(refusal("{% set it = namespace() %}{% set it.inner = [it] %}").contains("cannot be stored in another"));
}

#[test]
fn a_source_that_is_too_large_or_too_deep_is_an_error() {
    assert!(refusal(&" ".repeat(2 << 20)).contains("more than 1048576"));
    assert!(refusal(&format!("{{{{ {} }}}}", "(".repeat(999))).contains("syntax error"));
    assert!(refusal(&format!("{{{{ a{} }}}}", " + a".repeat(99_999))).contains("more than 1024 tokens"));
    let branches = ["{% if a %}", &"{% elif a %}".repeat(50_000), "{% endif %}"].concat();
    assert!(refusal(&branches).contains("more than 128 elif tags"));
}

fn render(source: &str, messages: &[Message]) -> String {
    compile(source).unwrap().render(messages, &TemplateOptions::default()).unwrap()
}

/// The checks for fuel move every instruction. The expected text is from transformers 4.57.1.
#[test]
fn loops_macros_and_lists_give_what_transformers_gives() {
    let source = "{% set it = namespace(all=[]) %}\
        {% for n in [1, 2, 3] + [4] * 2 if n > 1 %}\
        {% if n == 3 %}{% continue %}{% endif %}{% set it.all = it.all + [n * 2] %}\
        {% endfor %}{{ it.all[1:] | join(',') }};\
        {% macro wrap(text, end='>') %}<{{ text }}{{ caller() if caller else '' }}{{ end }}{% endmacro %}\
        {{ wrap('a', end=']') }}{% call wrap('b') %}c{% endcall %};\
        {% for item in [1, [2, [3]]] recursive %}{{ loop(item) if item is iterable else item }}{% endfor %};\
        {{ 1 < it.all | length < 4 and (none or 'yes') }}";
    assert_eq!(render(source, &[]), "8,8;<a]<bc>;123;yes");
}

/// The expected text is from transformers 4.57.1.
#[test]
fn the_generation_tag_renders_its_body() {
    let source =
        "{% for m in messages %}\n  {% generation %}\n{{ m.content }} {%- endgeneration %};{% endfor %}generation";
    let messages = [Message::new("user", "One"), Message::new("assistant", "Two")];
    assert_eq!(render(source, &messages), "One;Two;generation");
}

#[test]
fn leading_system_messages_are_joined_only_where_a_template_takes_one() {
    let messages = [Message::new("system", "a"), Message::new("developer", "b"), Message::new("user", "c")];
    let with = |body: &str| render(&["{% for m in messages %}", body, "{% endfor %}"].concat(), &messages);
    let show = "{{ m.role }}={{ m.content }};";
    let refusing = "{% if m.role != 'user' and not loop.first %}{{ raise_exception('One only.') }}{% endif %}";
    let dropping = "{% if m.role != 'user' and not loop.first %}{% continue %}{% endif %}";
    assert_eq!(with(show), "system=a;developer=b;user=c;");
    assert_eq!(with(&[refusing, show].concat()), "system=a\n\nb;user=c;");
    assert_eq!(with(&[dropping, show].concat()), "system=a\n\nb;user=c;");
}

#[test]
fn the_tool_use_template_renders_conversations_with_tools() {
    let both = |copy: &Copy| {
        let template = ChatTemplate::of(&Tokenizer::load(copy.path()).unwrap()).unwrap();
        let mut with_tools = TemplateOptions::default();
        with_tools.tools.push("{}".parse().unwrap());
        [TemplateOptions::default(), with_tools]
            .map(|options| template.render(&[], &options).unwrap_or_else(|error| error.to_string()))
    };
    let named = json!([{ "name": "tool_use", "template": "listed" }, { "name": "default", "template": "plain" }]);
    let copy = Copy::of("qwen3").edit_json("tokenizer_config.json", |config| config["chat_template"] = named);
    assert_eq!(both(&copy), ["plain", "listed"]);

    let file = copy.join("additional_chat_templates/tool_use.jinja");
    fs::create_dir(file.parent().unwrap()).unwrap();
    fs::write(&file, "apart").unwrap();
    assert_eq!(both(&copy), ["plain", "apart"]);

    fs::write(&file, "{% if %}").unwrap();
    let [plain, broken] = both(&copy);
    assert!(plain == "plain" && broken.contains("tool_use.jinja failed at line 1"), "{broken}");
}

#[test]
#[ignore = "needs BURN_MOE_DATA"]
fn qwen35s_template_outlives_a_flood_of_tools_and_takes_two_system_messages() {
    let template = compile(&fs::read_to_string(data().join("text/qwen35-chat-template.jinja")).unwrap()).unwrap();
    let messages = [Message::new("system", "a"), Message::new("system", "b"), Message::new("user", "c")];
    let mut flood = TemplateOptions::default();
    // As many as fit in a request of 4 MiB.
    flood.tools.resize((4 << 20) / "{},".len(), "{}".parse().unwrap());
    let message = template.render(&messages[1..], &flood).unwrap_err().to_string();
    assert!(message.contains("limit on its steps and memory"), "{message}");

    let expected =
        "<|im_start|>system\na\n\nb<|im_end|>\n<|im_start|>user\nc<|im_end|>\n<|im_start|>assistant\n<think>\n";
    assert_eq!(template.render(&messages, &TemplateOptions::default()).unwrap(), expected);
}
