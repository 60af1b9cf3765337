//! Bounding a render's time and memory by fuel alone, so that it needs no thread and no clock.
//!
//! minijinja charges for instructions and for the values that it builds. But it adds, repeats and slices lists lazily
//! and for free, and lists may share their items, so a few steps can make a value that takes forever to print or
//! compare. Here every lazy list is built at once, and an operation that may read a whole value pays for all of it first.

use minijinja::machinery::Instruction;
use minijinja::value::ValueKind;
use minijinja::{Environment, Error, ErrorKind, State, Value};
use minijinja_contrib::pycompat;

use super::json::items;

/// The fuel for one render. A unit pays for one instruction, for one visit to a value or for 64 bytes, so a render
/// holds about 256 MB at most.
const FUEL: u64 = 4_000_000;
const BYTES_PER_UNIT: usize = 64;
const MAX_RECURSION: usize = 200;
/// The deepest nesting of a value, since values are printed, compared and freed by recursion. A request's JSON
/// has up to 128 levels.
const MAX_NESTING: usize = 160;

// The checks are Jinja tests and filters, under names that no template can spell.
const READ: &str = "!read";
const INDEX: &str = "!index";
const STORE: &str = "!store";
const LAZY: &str = "!lazy";
const REFUSE: &str = "!refuse";
/// Makes minijinja look a test or a filter up by its name.
const UNCACHED: u8 = !0;

pub fn install(environment: &mut Environment<'static>) {
    environment.set_fuel(Some(FUEL));
    environment.set_recursion_limit(MAX_RECURSION);
    environment.add_test(READ, read);
    environment.add_test(INDEX, index);
    environment.add_test(STORE, store);
    environment.add_test(LAZY, is_lazy);
    environment.add_filter(REFUSE, refuse);
    environment.add_filter("at_run_time", identity);
    environment.set_unknown_method_callback(call_method);
    // Jinja lacks these, and minijinja's do work before or without paying for it.
    for filter in ["chain", "lines", "split"] {
        environment.remove_filter(filter);
    }
    environment.remove_global("debug");
}

/// Appends the instructions that pay for what `instruction` will read. They leave the stack as it was.
pub fn check_operands<'s>(instruction: &Instruction<'s>, code: &mut Vec<Instruction<'s>>) {
    use Instruction::*;

    let (test, operands) = match *instruction {
        // These look at no item of a list, and minijinja charges for the bytes of a string.
        ApplyFilter("length" | "count" | "default" | "d" | "first" | "last" | "list" | "at_run_time", ..) => return,
        PerformTest(name, Some(1), _) if name != "lower" && name != "upper" => return,
        SetAttr(_) => {
            // The namespace is on top of the value.
            code.push(Swap);
            check(STORE, 1, code);
            code.push(Swap);
            return;
        }
        // With `*arguments`, their number is unknown, so the loop cannot be told from what it would keep.
        CallMethod("changed", None) => {
            code.extend([
                LoadConst(Value::from("loop.changed takes no *arguments")),
                ApplyFilter(REFUSE, Some(1), UNCACHED),
            ]);
            return;
        }
        ApplyFilter(_, Some(count), _) | PerformTest(_, Some(count), _) | CallMethod(_, Some(count)) => {
            (READ, usize::from(count))
        }
        BuildList(Some(count)) | BuildTuple(Some(count)) | UnpackLists(count) | MergeKwargs(count) => (READ, count),
        BuildMap(pairs) => (READ, 2 * pairs),
        Eq | Ne | Lt | Lte | Gt | Gte | In | CompareAndPreserve(_) | StringConcat => (READ, 2),
        Emit | Include(_) | LoadBlocks | PushAutoEscape => (READ, 1),
        PushLoop(_) => (INDEX, 1),
        GetItem => (INDEX, 2),
        Slice => (INDEX, 4),
        _ => return,
    };
    check(test, operands, code);
    // A loop keeps the arguments of `loop.changed`.
    if let CallMethod("changed", Some(count @ 2..)) = *instruction {
        check(STORE, usize::from(count) - 1, code);
    }
}

/// Appends the instructions that pay for the result of `instruction`, which is the last in `code`.
pub fn check_result<'s>(instruction: &Instruction<'s>, code: &mut Vec<Instruction<'s>>) {
    use Instruction::*;

    match instruction {
        Add | Mul | Slice | ApplyFilter(..) | CallMethod(..) => {
            let end = code.len() as u32 + 4;
            let build = ApplyFilter("list", Some(1), UNCACHED);
            code.extend([DupTop, PerformTest(LAZY, Some(1), UNCACHED), JumpIfFalse(end), build]);
        }
        // `dict` and `namespace` nest their arguments. Those of a macro are paid for where it uses them.
        CallFunction(..) | CallObject(_) => check(READ, 1, code),
        _ => {}
    }
}

/// Appends instructions that give `test` the top `count` values of the stack, as a list.
fn check<'s>(test: &'static str, count: usize, code: &mut Vec<Instruction<'s>>) {
    use Instruction::*;

    let run = [DupTop, PerformTest(test, Some(1), UNCACHED), DiscardTop];
    // Only `INDEX` tells one operand from another, so the other tests can take a lone value as it is.
    if count == 1 && test != INDEX {
        code.extend(run);
    } else {
        code.push(BuildList(Some(count)));
        code.extend(run);
        code.extend([UnpackLists(1), DiscardTop]);
    }
}

/// Pays for reading all of `value`.
pub fn read(state: &State, value: &Value) -> Result<bool, Error> {
    walk(value, 0, &|part| state.consume_fuel(1 + string_cost(part)))?;
    Ok(true)
}

/// Pays for looking into the first of `operands` with the others. Of containers, only a string is scanned for that.
fn index(state: &State, operands: &Value) -> Result<bool, Error> {
    let mut operands = items(operands);
    state.consume_fuel(string_cost(&operands.next().unwrap_or_default()))?;
    for key in operands {
        read(state, &key)?;
    }
    Ok(true)
}

/// Refuses to put one mutable object in another, which could form a cycle that is never freed.
fn store(state: &State, value: &Value) -> Result<bool, Error> {
    walk(value, 0, &|part| {
        let name = part.as_object().map_or("", |object| object.type_name());
        if name.ends_with("::Namespace") || name.ends_with("::Loop") {
            return Err(Error::new(ErrorKind::InvalidOperation, "a namespace or a loop cannot be stored in another"));
        }
        state.consume_fuel(1)
    })?;
    Ok(true)
}

fn refuse(problem: String) -> Result<Value, Error> {
    Err(Error::new(ErrorKind::InvalidOperation, problem))
}

fn is_lazy(value: &Value) -> bool {
    value.kind() == ValueKind::Iterable
}

fn identity(value: Value) -> Value {
    value
}

fn string_cost(value: &Value) -> u64 {
    (value.as_str().map_or(0, str::len) / BYTES_PER_UNIT) as u64
}

/// Visits `value` and every key and item in it, once for each time that it occurs.
fn walk(value: &Value, depth: usize, visit: &dyn Fn(&Value) -> Result<(), Error>) -> Result<(), Error> {
    visit(value)?;
    let Some(object) = value.as_object() else { return Ok(()) };
    if depth > MAX_NESTING {
        return Err(Error::new(ErrorKind::InvalidOperation, format!("a value has more than {MAX_NESTING} levels")));
    }
    // The keys of a list are its indices.
    let has_keys = value.kind() == ValueKind::Map;
    for (key, item) in object.try_iter_pairs().into_iter().flatten() {
        if has_keys {
            walk(&key, depth + 1, visit)?;
        }
        walk(&item, depth + 1, visit)?;
    }
    Ok(())
}

/// Calls one of Python's methods, having paid for those whose work can far exceed the size of their operands.
fn call_method(state: &mut State, value: &Value, method: &str, arguments: &[Value]) -> Result<Value, Error> {
    let text = value.as_str().unwrap_or_default();
    let argument = arguments.first().and_then(Value::as_str);
    let cost = match (method, argument) {
        ("strip" | "lstrip" | "rstrip", Some(set)) => text.len().saturating_mul(set.len()) / BYTES_PER_UNIT,
        ("split", Some(separator)) => text.matches(separator).count(),
        ("split" | "splitlines", _) => text.matches(char::is_whitespace).count(),
        ("format", _) => {
            // Each field may repeat any argument, and any number in it may be a width.
            let longest = arguments.iter().map(|argument| argument.to_string().len()).max().unwrap_or(0);
            let fields = text.split('{').skip(1).filter_map(|rest| rest.split('}').next());
            let numbers = fields.flat_map(|field| field.split(|character: char| !character.is_ascii_digit()));
            let widths = numbers.filter_map(|number| number.parse::<usize>().ok());
            widths.fold(text.matches('{').count().saturating_mul(longest), usize::saturating_add) / BYTES_PER_UNIT
        }
        _ => 0,
    };
    state.consume_fuel(cost as u64)?;
    pycompat::unknown_method_callback(state, value, method, arguments)
}
