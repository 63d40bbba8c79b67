//! Device selectors: CEL expressions over the variable `device`.
//!
//! The API server has type-checked an expression and estimated its cost. The limits here are much lower than its own,
//! since one task evaluates every pod's selectors.

mod functions;
mod patterns;
#[cfg(test)]
mod tests;
mod values;

use std::{
    cell::Cell,
    fmt,
    hash::{Hash, Hasher},
    sync::{
        Arc, Mutex, OnceLock, PoisonError,
        atomic::{AtomicU64, AtomicUsize, Ordering},
    },
};

use cel::{
    Context, ExecutionError, IdedExpr, Value,
    common::ast::{EntryExpr, Expr},
};

use super::Device;
use crate::{Name, Shared, shared::pooled};

/// The API server's limit.
const MAX_BYTES: usize = 10 << 10;
/// Evaluation recurses, so this bounds its stack.
const MAX_DEPTH: usize = 48;
/// On one device: the iterations of all loops, times the operations in the largest loop. That takes about 1 ms.
const MAX_COST: usize = 20_000;
/// The operations that take as long as it does to parse one byte, to make a device's value, and to compile a large pattern.
const TO_PARSE_BYTE: usize = 50;
const TO_READ_DEVICE: usize = 40;
const TO_COMPILE_PATTERN: usize = 5000;
/// The parser recurses before the depth is known. Only the part that is used takes memory.
const PARSER_STACK_BYTES: usize = 256 << 20;
/// A device remembers the results of this many selectors.
const MAX_RESULTS: usize = 128;
/// A message quotes this many characters of an expression, or of an error.
const QUOTED_CHARS: usize = 120;

/// One CEL expression. Equal ones are compiled once in a process.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct DeviceSelector(Arc<Expression>);

struct Expression {
    text: Name,
    /// Unique in this process.
    serial: u64,
    program: OnceLock<Result<Program, Name>>,
}

pooled!(Expression);

struct Program {
    root: IdedExpr,
    size: Size,
}

/// The results of recent selectors on one device, by their serial numbers. They are no part of its value.
#[derive(Debug, Default)]
pub(super) struct Results(Mutex<Vec<(u64, Result<bool, Name>)>>);

impl DeviceSelector {
    /// A selector with this expression. It is compiled when it is first used.
    pub fn new(text: &str) -> Self {
        static NEXT_SERIAL: AtomicU64 = AtomicU64::new(0);
        let serial = NEXT_SERIAL.fetch_add(1, Ordering::Relaxed);
        Self(Arc::new(Expression { text: text.into(), serial, program: OnceLock::new() }).shared())
    }

    /// The expression.
    pub fn text(&self) -> &Name {
        &self.0.text
    }

    /// Whether the device matches, or why the expression fails on it.
    pub fn matches(&self, device: &Device) -> Result<bool, Name> {
        self.matches_within(device, &Cell::new(usize::MAX))
    }

    /// Like [`matches`](Self::matches), and takes the operations of an evaluation from `budget`. With none left, it fails
    /// unless the device has the result already.
    pub(super) fn matches_within(&self, device: &Device, budget: &Cell<usize>) -> Result<bool, Name> {
        let mut results = device.results.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, result)) = results.iter().find(|(serial, _)| *serial == self.0.serial) {
            return result.clone();
        }
        if budget.get() == 0 {
            return Err("the pod's selectors are too costly to evaluate at once".into());
        }
        let result =
            self.program(budget).as_ref().map_err(Name::clone).and_then(|it| it.evaluate(device, budget));
        if results.len() == MAX_RESULTS {
            results.drain(..1);
        }
        results.push((self.0.serial, result.clone()));
        result
    }

    fn program(&self, budget: &Cell<usize>) -> &Result<Program, Name> {
        self.0.program.get_or_init(|| {
            let text = self.0.text.clone();
            budget.update(|left| left.saturating_sub(text.len() * TO_PARSE_BYTE));
            let parser = std::thread::Builder::new().stack_size(PARSER_STACK_BYTES);
            let parser = parser.spawn(move || Program::compile(&text)).map_err(|error| quoted(&error))?;
            parser.join().unwrap_or_else(|_| Err("it cannot be parsed".into()))
        })
    }
}

/// The start of the expression, on one line.
impl fmt::Display for DeviceSelector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`{}`", quoted(&self.0.text))
    }
}

impl Program {
    fn compile(text: &str) -> Result<Self, Name> {
        if text.len() > MAX_BYTES {
            return Err(format!("it is longer than {MAX_BYTES} bytes").into());
        }
        let too_deep = || Name::from(format!("it is nested more than {MAX_DEPTH} deep"));
        let root =
            functions::environment()?.parser().parse(text).map_err(|all| match all.errors.first() {
                Some(error) if error.msg.to_lowercase().contains("recursion") => too_deep(),
                Some(error) => quoted(&error.msg),
                None => quoted(&all),
            })?;
        let size = Size::of(&root);
        if size.depth > MAX_DEPTH {
            return Err(too_deep());
        }
        Ok(Self { root, size })
    }

    fn evaluate(&self, device: &Device, budget: &Cell<usize>) -> Result<bool, Name> {
        let iterations = AtomicUsize::new(0);
        let max_iterations = MAX_COST / self.size.largest_loop.max(1);
        let is_too_costly = || iterations.fetch_add(1, Ordering::Relaxed) >= max_iterations;
        let mut context = Context::with_env(functions::environment()?);
        context.set_interrupt(&is_too_costly);
        context.add_variable_as_val("device", values::of_device(device));
        // Unlike `resolve_val`, `resolve` obeys the interrupt.
        let value = Value::resolve(&self.root, &context);
        let patterns = patterns::take_usage();
        let in_loops = iterations.load(Ordering::Relaxed) * self.size.largest_loop;
        let cost =
            TO_READ_DEVICE + self.size.operations + in_loops + patterns.compilations * TO_COMPILE_PATTERN;
        budget.update(|left| left.saturating_sub(cost));
        match value {
            _ if patterns.calls > patterns::MAX_CALLS => Err(format!(
                "it is too costly: it matches more than {} regular expressions",
                patterns::MAX_CALLS
            )
            .into()),
            Ok(Value::Bool(matches)) => Ok(matches),
            Ok(value) => Err(format!("its result is {}, and not bool", value.type_of()).into()),
            Err(ExecutionError::Interrupted) => {
                Err(format!("it is too costly: its loops run more than {MAX_COST} operations").into())
            }
            Err(error) => Err(quoted(&error)),
        }
    }
}

#[derive(Default)]
struct Size {
    depth: usize,
    operations: usize,
    /// The operations in one iteration of the largest loop.
    largest_loop: usize,
}

impl Size {
    fn of(expression: &IdedExpr) -> Self {
        let mut size = Self::default();
        let mut add = |child: &IdedExpr, is_in_loop: bool| {
            let child = Self::of(child);
            size.depth = size.depth.max(child.depth);
            size.operations += child.operations;
            let in_loop = if is_in_loop { child.operations } else { child.largest_loop };
            size.largest_loop = size.largest_loop.max(in_loop);
        };
        match &expression.expr {
            Expr::Call(call) => {
                call.target.as_deref().into_iter().chain(&call.args).for_each(|it| add(it, false))
            }
            Expr::Comprehension(it) => {
                [&it.iter_range, &it.accu_init, &it.result].into_iter().for_each(|it| add(it, false));
                [&it.loop_cond, &it.loop_step].into_iter().for_each(|it| add(it, true));
            }
            Expr::List(list) => list.elements.iter().for_each(|it| add(it, false)),
            Expr::Select(select) => add(&select.operand, false),
            Expr::Map(cel::common::ast::MapExpr { entries })
            | Expr::Struct(cel::common::ast::StructExpr { entries, .. }) => {
                for entry in entries {
                    match &entry.expr {
                        EntryExpr::MapEntry(it) => {
                            [&it.key, &it.value].into_iter().for_each(|it| add(it, false))
                        }
                        EntryExpr::StructField(it) => add(&it.value, false),
                    }
                }
            }
            Expr::Unspecified | Expr::Ident(_) | Expr::Literal(_) => {}
        }
        Self { depth: size.depth + 1, operations: size.operations + 1, ..size }
    }
}

fn quoted(text: &impl ToString) -> Name {
    let line = Vec::from_iter(text.to_string().split_whitespace()).join(" ");
    match line.char_indices().nth(QUOTED_CHARS) {
        Some((end, _)) => format!("{}…", &line[..end]).into(),
        None => line.into(),
    }
}

impl fmt::Debug for Expression {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.text.fmt(f)
    }
}

impl PartialEq for Expression {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text
    }
}

impl Eq for Expression {}

impl Hash for Expression {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.text.hash(state);
    }
}

/// A clone may be changed, so it starts with no results.
impl Clone for Results {
    fn clone(&self) -> Self {
        Self::default()
    }
}

impl PartialEq for Results {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Eq for Results {}
