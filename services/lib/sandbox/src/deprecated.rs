//! The names that items had in release 1.

#![allow(missing_docs)]

#[deprecated = "renamed to `try_eprintln`"]
#[macro_export]
macro_rules! tell {
    ($($arguments:tt)*) => { $crate::try_eprintln!($($arguments)*) };
}
