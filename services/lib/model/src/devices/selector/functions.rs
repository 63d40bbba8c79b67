//! The CEL environment: the standard extensions, and Kubernetes' functions for quantities, versions and lists.

use std::{
    cmp::Ordering,
    sync::{Arc, LazyLock},
};

use cel::{
    DeclarationError, Env, ExecutionError, RuntimeOptions, add_member_overload, add_overload,
    common::{
        types::{CelBool, CelDouble, CelInt, CelString, DYN_TYPE, LIST_TYPE},
        value::{CowVal, Val},
    },
    extensions,
};

use super::{
    patterns,
    values::{CelQuantity, CelSemver},
};
use crate::{Name, Quantity};

/// The longest list that `lists.range` makes.
const MAX_RANGE: usize = 256;

type Fallible<T> = Result<T, ExecutionError>;

pub(super) fn environment() -> Result<Arc<Env>, Name> {
    static ENVIRONMENT: LazyLock<Result<Arc<Env>, Name>> =
        LazyLock::new(|| build().map(Arc::new).map_err(|error| error.to_string().into()));
    ENVIRONMENT.clone()
}

fn build() -> Result<Env, DeclarationError> {
    let mut env = Env::stdlib();
    env.set_options(RuntimeOptions::default().with_interrupt_check_frequency(1));
    env.add_extension(extensions::bindings)?;
    env.add_extension(extensions::strings)?;
    env.add_extension(extensions::sets)?;
    env.add_extension(extensions::network)?;
    env.add_extension(extensions::two_var_comprehensions)?;
    env.add_library(extensions::Lists::default().with_max_range_size(MAX_RANGE))?;
    patterns::register(&mut env)?;
    register_quantities(&mut env)?;
    register_versions(&mut env)?;
    register_lists(&mut env)?;
    Ok(env)
}

/// Registers `compareTo`, `isGreaterThan` and `isLessThan` for a type.
macro_rules! comparisons {
    ($env:ident, $kind:ident) => {{
        fn compare_to(a: &$kind, b: &$kind) -> CelInt {
            (a.0.cmp(&b.0) as i64).into()
        }
        fn is_greater_than(a: &$kind, b: &$kind) -> CelBool {
            (a.0 > b.0).into()
        }
        fn is_less_than(a: &$kind, b: &$kind) -> CelBool {
            (a.0 < b.0).into()
        }
        add_member_overload!($env, fn compare_to: ($kind, $kind) -> CelInt)?;
        add_member_overload!($env, fn is_greater_than: ($kind, $kind) -> CelBool)?;
        add_member_overload!($env, fn is_less_than: ($kind, $kind) -> CelBool)?;
    }};
}

fn register_quantities(env: &mut Env) -> Result<(), DeclarationError> {
    fn quantity(text: &CelString) -> Fallible<CelQuantity> {
        let text = text.inner();
        let (sign, unsigned) = text.strip_prefix('-').map_or((1, text), |rest| (-1, rest));
        let error = |error| ExecutionError::function_error("quantity", format!("{text:?} {error}"));
        Ok(CelQuantity(sign * unsigned.parse::<Quantity>().map_err(error)?.millis()))
    }
    fn is_quantity(text: &CelString) -> CelBool {
        quantity(text).is_ok().into()
    }
    fn sign(it: &CelQuantity) -> CelInt {
        (it.0.signum() as i64).into()
    }
    fn as_integer(it: &CelQuantity) -> Fallible<CelInt> {
        let whole = i64::try_from(it.0 / 1000).ok().filter(|_| it.0 % 1000 == 0);
        whole.map(Into::into).ok_or_else(|| ExecutionError::function_error("asInteger", "it is no integer"))
    }
    fn is_integer(it: &CelQuantity) -> CelBool {
        as_integer(it).is_ok().into()
    }
    fn as_approximate_float(it: &CelQuantity) -> CelDouble {
        (it.0 as f64 / 1000.0).into()
    }
    fn add(a: &CelQuantity, b: &CelQuantity) -> CelQuantity {
        CelQuantity(a.0.saturating_add(b.0))
    }
    fn sub(a: &CelQuantity, b: &CelQuantity) -> CelQuantity {
        CelQuantity(a.0.saturating_sub(b.0))
    }
    fn add_int(a: &CelQuantity, b: &CelInt) -> CelQuantity {
        add(a, &CelQuantity(i128::from(*b.inner()) * 1000))
    }
    fn sub_int(a: &CelQuantity, b: &CelInt) -> CelQuantity {
        sub(a, &CelQuantity(i128::from(*b.inner()) * 1000))
    }
    comparisons!(env, CelQuantity);
    add_overload!(env, fn quantity: (CelString) -> Result<CelQuantity>)?;
    add_overload!(env, fn is_quantity: (CelString) -> CelBool)?;
    add_overload!(env, fn sign: (CelQuantity) -> CelInt)?;
    add_member_overload!(env, fn as_integer: (CelQuantity) -> Result<CelInt>)?;
    add_member_overload!(env, fn is_integer: (CelQuantity) -> CelBool)?;
    add_member_overload!(env, fn as_approximate_float: (CelQuantity) -> CelDouble)?;
    add_member_overload!(env, fn add: (CelQuantity, CelQuantity) -> CelQuantity)?;
    add_member_overload!(env, fn sub: (CelQuantity, CelQuantity) -> CelQuantity)?;
    add_member_overload!(env, fn add_int: (CelQuantity, CelInt) -> CelQuantity, name = "add")?;
    add_member_overload!(env, fn sub_int: (CelQuantity, CelInt) -> CelQuantity, name = "sub")
}

fn register_versions(env: &mut Env) -> Result<(), DeclarationError> {
    fn semver(text: &CelString) -> Fallible<CelSemver> {
        CelSemver::parse(text.inner()).map_err(|error| ExecutionError::function_error("semver", error))
    }
    fn semver_with(text: &CelString, normalize: &CelBool) -> Fallible<CelSemver> {
        if *normalize.inner() { semver(&normalized(text.inner()).into()) } else { semver(text) }
    }
    fn is_semver(text: &CelString) -> CelBool {
        semver(text).is_ok().into()
    }
    fn is_semver_with(text: &CelString, normalize: &CelBool) -> CelBool {
        semver_with(text, normalize).is_ok().into()
    }
    fn major(it: &CelSemver) -> CelInt {
        it.0.major.cast_signed().into()
    }
    fn minor(it: &CelSemver) -> CelInt {
        it.0.minor.cast_signed().into()
    }
    fn patch(it: &CelSemver) -> CelInt {
        it.0.patch.cast_signed().into()
    }
    comparisons!(env, CelSemver);
    add_overload!(env, fn semver: (CelString) -> Result<CelSemver>)?;
    add_overload!(env, fn semver_with: (CelString, CelBool) -> Result<CelSemver>, name = "semver")?;
    add_overload!(env, fn is_semver: (CelString) -> CelBool)?;
    add_overload!(env, fn is_semver_with: (CelString, CelBool) -> CelBool, name = "isSemver")?;
    add_member_overload!(env, fn major: (CelSemver) -> CelInt)?;
    add_member_overload!(env, fn minor: (CelSemver) -> CelInt)?;
    add_member_overload!(env, fn patch: (CelSemver) -> CelInt)
}

/// Without a leading `v` and leading zeros, and with three parts.
fn normalized(version: &str) -> String {
    let without_zeros = |part: &str| match part.trim_start_matches('0') {
        rest if rest.len() < part.len() && !rest.starts_with(|c: char| c.is_ascii_digit()) => {
            format!("0{rest}")
        }
        rest => rest.to_owned(),
    };
    let mut parts =
        Vec::from_iter(version.strip_prefix('v').unwrap_or(version).splitn(3, '.').map(without_zeros));
    parts.resize(3, "0".into());
    parts.join(".")
}

fn register_lists(env: &mut Env) -> Result<(), DeclarationError> {
    env.add_member_overload("sum", "list.sum", LIST_TYPE, vec![], |args| {
        let mut values = elements(&args).into_iter();
        let mut sum = values.next().map_or_else(|| Box::new(CelInt::from(0)), Val::clone_as_boxed);
        for value in values {
            let adder =
                sum.as_adder().ok_or_else(|| ExecutionError::function_error("sum", "not a number"))?;
            sum = adder.add(value)?.into_owned();
        }
        Ok(CowVal::Owned(sum))
    })?;
    env.add_member_overload("min", "list.min", LIST_TYPE, vec![], |args| extreme(&args, Ordering::Less))?;
    env.add_member_overload("max", "list.max", LIST_TYPE, vec![], |args| extreme(&args, Ordering::Greater))?;
    env.add_member_overload("isSorted", "list.isSorted", LIST_TYPE, vec![], |args| {
        let orders =
            elements(&args).windows(2).map(|pair| compare(pair[0], pair[1])).collect::<Fallible<Vec<_>>>();
        Ok(CowVal::owned(CelBool::from(!orders?.contains(&Ordering::Greater))))
    })?;
    env.add_member_overload("indexOf", "list.indexOf", LIST_TYPE, vec![DYN_TYPE], |args| {
        Ok(index(elements(&args).iter().position(|it| is_last_argument(*it, &args))))
    })?;
    env.add_member_overload("lastIndexOf", "list.lastIndexOf", LIST_TYPE, vec![DYN_TYPE], |args| {
        Ok(index(elements(&args).iter().rposition(|it| is_last_argument(*it, &args))))
    })?;
    // An attribute may be one value in one driver's slices, and a list in another's.
    env.add_member_overload("includes", "dyn.includes", DYN_TYPE, vec![DYN_TYPE], |args| {
        let mut values = elements(&args).into_iter().chain(args.first().map(AsRef::as_ref));
        Ok(CowVal::owned(CelBool::from(values.any(|it| is_last_argument(it, &args)))))
    })
}

/// The elements of the receiver.
fn elements<'a, 'v>(args: &'a [CowVal<'_, 'v>]) -> Vec<&'a (dyn Val + 'v)> {
    let Some(mut values) = args.first().and_then(|it| it.as_ref().as_iterable()).map(|it| it.iter()) else {
        return Vec::new();
    };
    std::iter::from_fn(|| values.next()).collect()
}

fn is_last_argument(value: &dyn Val, args: &[CowVal]) -> bool {
    args.last().is_some_and(|last| value.equals(last.as_ref()))
}

fn index<'b, 'v>(position: Option<usize>) -> CowVal<'b, 'v> {
    CowVal::owned(CelInt::from(position.map_or(-1, |at| at as i64)))
}

fn compare(a: &dyn Val, b: &dyn Val) -> Fallible<Ordering> {
    a.as_comparer().ok_or_else(|| ExecutionError::function_error("<", "the values have no order"))?.compare(b)
}

fn extreme<'b, 'v>(args: &[CowVal<'_, 'v>], wanted: Ordering) -> Fallible<CowVal<'b, 'v>> {
    let mut values = elements(args).into_iter();
    let first =
        values.next().ok_or_else(|| ExecutionError::function_error("min or max", "the list is empty"))?;
    let best =
        values.try_fold(first, |best, next| Ok(if compare(next, best)? == wanted { next } else { best }));
    best.map(|it| CowVal::Owned(it.clone_as_boxed()))
}
