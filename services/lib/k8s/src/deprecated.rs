//! The names that items had in release 1.
//!
//! An enum's old name is a re-export, because variants cannot be imported through a type alias.

#![allow(missing_docs)]

#[deprecated = "renamed to `SpecError`"]
pub use crate::SpecError as Obstacle;

#[deprecated = "renamed to `GangSpec`"]
pub type GangTerms = crate::GangSpec;
#[deprecated = "renamed to `ReportedResources`"]
pub type Offer = crate::cnr::ReportedResources;
#[deprecated = "renamed to `GroupSpec`"]
pub type Terms = crate::group::GroupSpec;
