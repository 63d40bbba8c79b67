//! CEL's `matches`, and Kubernetes' `find` and `findAll`.
//!
//! The `cel` crate's own `matches` compiles its pattern at every call, however large that is.

use std::{
    cell::Cell,
    sync::{LazyLock, Mutex, PoisonError},
};

use cel::{
    DeclarationError, Env, ExecutionError, add_member_overload, add_overload,
    common::{
        types::{CelBool, CelInt, CelList, CelString},
        value::Val,
    },
};
use hashlink::LruCache;
use regex::bytes::{Regex, RegexBuilder};

const MAX_PATTERNS: usize = 256;
const MAX_COMPILED_BYTES: usize = 64 << 10;
/// In one evaluation.
pub(super) const MAX_CALLS: usize = 32;

/// What one evaluation has done with patterns.
#[derive(Clone, Copy, Default)]
pub(super) struct Usage {
    pub(super) calls: usize,
    pub(super) compilations: usize,
}

thread_local! {
    /// The functions that `cel` calls have no other way to keep state.
    static USAGE: Cell<Usage> = Cell::default();
}

/// This thread's usage since the last call.
pub(super) fn take_usage() -> Usage {
    USAGE.take()
}

pub(super) fn register(env: &mut Env) -> Result<(), DeclarationError> {
    add_overload!(env, fn matches: (CelString, CelString) -> Result<CelBool>, id = "matches")?;
    add_member_overload!(env, fn matches: (CelString, CelString) -> Result<CelBool>)?;
    add_member_overload!(env, fn find: (CelString, CelString) -> Result<CelString>)?;
    add_member_overload!(env, fn find_all: (CelString, CelString) -> Result<CelList>)?;
    add_member_overload!(env, fn find_up_to: (CelString, CelString, CelInt) -> Result<CelList>, name = "findAll")
}

fn with_regex<T>(pattern: &CelString, apply: impl FnOnce(&Regex) -> T) -> Result<T, ExecutionError> {
    type Compiled = LruCache<String, Result<Regex, regex::Error>>;
    static COMPILED: LazyLock<Mutex<Compiled>> = LazyLock::new(|| LruCache::new(MAX_PATTERNS).into());
    let (pattern, mut compiled) = (pattern.inner(), COMPILED.lock().unwrap_or_else(PoisonError::into_inner));
    USAGE.with(|usage| usage.update(|it| Usage { calls: it.calls + 1, ..it }));
    if USAGE.get().calls > MAX_CALLS {
        return Err(ExecutionError::Interrupted);
    }
    let regex = compiled.remove(pattern).unwrap_or_else(|| {
        USAGE.with(|usage| usage.update(|it| Usage { compilations: it.compilations + 1, ..it }));
        // As in Kubernetes, classes such as `\w` are ASCII. Unicode's are also a hundred times as large.
        RegexBuilder::new(pattern).unicode(false).size_limit(MAX_COMPILED_BYTES).build()
    });
    let result = regex.as_ref().map(apply).map_err(|error| ExecutionError::function_error("matches", error));
    compiled.insert(pattern.into(), regex);
    result
}

fn matches(text: &CelString, pattern: &CelString) -> Result<CelBool, ExecutionError> {
    with_regex(pattern, |regex| regex.is_match(text.inner().as_bytes()).into())
}

fn find(text: &CelString, pattern: &CelString) -> Result<CelString<'static>, ExecutionError> {
    with_regex(pattern, |regex| string(regex.find(text.inner().as_bytes()).map_or(&[], |it| it.as_bytes())))
}

fn find_all(text: &CelString, pattern: &CelString) -> Result<CelList<'static>, ExecutionError> {
    find_up_to(text, pattern, &CelInt::from(-1))
}

/// A negative `limit` is none.
fn find_up_to(
    text: &CelString,
    pattern: &CelString,
    limit: &CelInt,
) -> Result<CelList<'static>, ExecutionError> {
    with_regex(pattern, |regex| {
        let found = regex
            .find_iter(text.inner().as_bytes())
            .take(usize::try_from(*limit.inner()).unwrap_or(usize::MAX));
        Vec::from_iter(found.map(|it| Box::new(string(it.as_bytes())) as Box<dyn Val>)).into()
    })
}

fn string(bytes: &[u8]) -> CelString<'static> {
    String::from_utf8_lossy(bytes).into_owned().into()
}
