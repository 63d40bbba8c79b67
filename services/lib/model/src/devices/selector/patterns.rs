//! CEL's `matches`, and Kubernetes' `find` and `findAll`.
//!
//! The `cel` crate's own `matches` compiles its pattern at every call, however large that is.

use std::sync::{LazyLock, Mutex, PoisonError};

use cel::{
    DeclarationError, Env, ExecutionError, add_member_overload, add_overload,
    common::{
        types::{CelBool, CelInt, CelList, CelString},
        value::Val,
    },
};
use hashlink::LruCache;
use regex::{Regex, RegexBuilder};

const MAX_PATTERNS: usize = 256;
const MAX_COMPILED_BYTES: usize = 256 << 10;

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
    let regex = compiled
        .remove(pattern)
        .unwrap_or_else(|| RegexBuilder::new(pattern).size_limit(MAX_COMPILED_BYTES).build());
    let result = regex.as_ref().map(apply).map_err(|error| ExecutionError::function_error("matches", error));
    compiled.insert(pattern.into(), regex);
    result
}

fn matches(text: &CelString, pattern: &CelString) -> Result<CelBool, ExecutionError> {
    with_regex(pattern, |regex| regex.is_match(text.inner()).into())
}

fn find(text: &CelString, pattern: &CelString) -> Result<CelString<'static>, ExecutionError> {
    with_regex(pattern, |regex| regex.find(text.inner()).map_or("", |it| it.as_str()).to_owned().into())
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
        let found = regex.find_iter(text.inner()).take(usize::try_from(*limit.inner()).unwrap_or(usize::MAX));
        Vec::from_iter(found.map(|it| Box::new(CelString::from(it.as_str().to_owned())) as Box<dyn Val>))
            .into()
    })
}
