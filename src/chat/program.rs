//! Compiling and running a template's source.
//!
//! minijinja has no hook for a template's literals or operators, so its instructions are rewritten before they run:
//! [`marks`](super::marks) go into the literals, and the checks of [`fuel`] around the operations.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use minijinja::machinery::{self, CodeGenerator, Instruction, Instructions, Token};
use minijinja::syntax::SyntaxConfig;
use minijinja::{AutoEscape, Environment, Error, ErrorKind, Value};

use super::marks::Marks;
use super::{fuel, python};

const NAME: &str = "chat";
// minijinja compiles a chain of operators or of `elif`s by recursion, and does not limit its length.
const MAX_TOKENS_IN_TAG: usize = 1024;
const MAX_ELIFS: usize = 128;

/// The Jinja environment of every render. It holds no template, so there is nothing to include, import or extend.
static ENVIRONMENT: LazyLock<Environment<'static>> = LazyLock::new(|| {
    let mut environment = Environment::new();
    environment.set_debug(false);
    python::install(&mut environment);
    fuel::install(&mut environment);
    environment
});

/// A chat template's source, known to parse. Instructions borrow from their source, so each run compiles it again.
#[derive(Clone, Debug)]
pub struct Program {
    source: String,
    syntax: SyntaxConfig,
}

impl Program {
    pub fn new(source: &str) -> Result<Self, Error> {
        let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?;
        // Jinja reads every line ending as `\n`.
        let source = source.replace("\r\n", "\n");
        check_chains(&source, syntax.clone())?;
        let source = adapt(&source, syntax.clone());
        machinery::parse(&source, NAME, syntax.clone())?;
        Ok(Self { source, syntax })
    }

    /// The output for `variables`, with `marks` on the control tokens of the template's own literals.
    pub fn run(&self, variables: Value, marks: Option<&Marks>) -> Result<String, Error> {
        let mut generator = CodeGenerator::new(NAME, &self.source);
        generator.compile_stmt(&machinery::parse(&self.source, NAME, self.syntax.clone())?);
        let (main, blocks) = generator.finish();
        let main = rewrite(&main, marks);
        let blocks: BTreeMap<_, _> = blocks.iter().map(|(&name, block)| (name, rewrite(block, marks))).collect();

        let environment: &Environment<'_> = &ENVIRONMENT;
        let mut text = String::new();
        let mut output = machinery::make_string_output(&mut text);
        machinery::eval(environment, &main, variables, &blocks, &mut output, AutoEscape::None)?;
        drop(output);
        Ok(text)
    }
}

/// Refuses a source that could overflow the stack while it is compiled, which would end the process.
fn check_chains(source: &str, syntax: SyntaxConfig) -> Result<(), Error> {
    let mut in_tag = 0;
    let mut elifs = 0;
    for (token, span) in machinery::tokenize(source, false, syntax).map_while(Result::ok) {
        let starts_anew = matches!(token, Token::BlockStart | Token::VariableStart | Token::TemplateData(_));
        in_tag = if starts_anew { 0 } else { in_tag + 1 };
        elifs += usize::from(matches!(token, Token::Ident("elif")));
        let problem = if in_tag > MAX_TOKENS_IN_TAG {
            format!("a tag at line {} has more than {MAX_TOKENS_IN_TAG} tokens", span.start_line)
        } else if elifs > MAX_ELIFS {
            format!("there are more than {MAX_ELIFS} elif tags")
        } else {
            continue;
        };
        return Err(Error::new(ErrorKind::SyntaxError, problem));
    }
    Ok(())
}

/// `source` with two changes that keep its line numbers.
///
/// transformers' `{% generation %}` only delimits the assistant's text for training, so it becomes `{% with %}`.
/// And a product of constants, which may be a huge list, is kept from being computed at compile time for no fuel.
fn adapt(source: &str, syntax: SyntaxConfig) -> String {
    let mut adapted = String::new();
    let mut copied = 0;
    let mut previous = Token::BlockEnd;
    // The parser reports what the lexer cannot read.
    for (token, span) in machinery::tokenize(source, false, syntax).map_while(Result::ok) {
        let replacement = match (&previous, &token) {
            (Token::BlockStart, Token::Ident("generation")) => Some("with"),
            (Token::BlockStart, Token::Ident("endgeneration")) => Some("endwith"),
            (
                Token::Int(_) | Token::Int128(_) | Token::Float(_) | Token::BracketClose | Token::ParenClose,
                Token::Mul,
            ) => Some("|at_run_time *"),
            _ => None,
        };
        if let Some(replacement) = replacement {
            adapted.push_str(&source[copied..span.start_offset as usize]);
            adapted.push_str(replacement);
            copied = span.end_offset as usize;
        }
        previous = token;
    }
    adapted + &source[copied..]
}

/// `original` with marks and fuel checks.
fn rewrite<'s>(original: &Instructions<'s>, marks: Option<&Marks>) -> Instructions<'s> {
    let mut code: Vec<Instruction<'s>> = Vec::new();
    // Where the replacement of each instruction starts in `code`, and then where the last one ends.
    let mut starts = vec![0];
    // Where each instruction itself is. Only these jump to places in `original`.
    let mut originals = Vec::new();
    for instruction in (0..).map_while(|index| original.get(index)) {
        fuel::check_operands(instruction, &mut code);
        originals.push(code.len());
        match (instruction, marks) {
            (Instruction::LoadConst(value), Some(marks)) => code.push(Instruction::LoadConst(marks.on_value(value))),
            (Instruction::EmitRaw(text), Some(marks)) => {
                code.extend([Instruction::LoadConst(Value::from_safe_string(marks.on_text(text))), Instruction::Emit]);
            }
            _ => code.push(instruction.clone()),
        }
        fuel::check_result(instruction, &mut code);
        starts.push(code.len());
    }
    for index in originals {
        if let Instruction::Jump(target)
        | Instruction::JumpIfFalse(target)
        | Instruction::JumpIfFalseOrPop(target)
        | Instruction::JumpIfTrueOrPop(target)
        | Instruction::Iterate(target)
        | Instruction::BuildMacro(_, target, _) = &mut code[index]
        {
            *target = starts[*target as usize] as u32;
        }
    }

    let mut rewritten = Instructions::new(original.name(), original.source());
    for (index, bounds) in (0..).zip(starts.windows(2)) {
        let line = original.get_line(index).unwrap_or(1) as u16;
        for instruction in &code[bounds[0]..bounds[1]] {
            rewritten.add_with_line(instruction.clone(), line);
        }
    }
    rewritten
}
