//! The engine, against a slow oracle and in small worked cases.

#[cfg(test)]
mod cases;
#[cfg(test)]
mod differential;
mod oracle;
