//! The kinds that can be reported. A new one is a file here and a line in [`INITIALISERS`].

mod cnr;
mod metadata;
mod nrt;
mod nrt_v1alpha1;
#[cfg(test)]
mod tests;

pub(crate) use self::nrt::POLICIES;
use crate::registry::Initialiser;

pub(crate) const INITIALISERS: [Initialiser; 3] = [cnr::register, nrt::register, nrt_v1alpha1::register];
