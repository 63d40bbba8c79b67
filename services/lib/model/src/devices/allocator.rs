//! Finds devices on one node for all of a pod's unallocated claims at once.
//!
//! Each request's candidates are listed and counted first, which refuses most requests that cannot be met. A bounded
//! backtracking search then takes the first solution.

mod candidates;
mod search;
mod supply;
#[cfg(test)]
mod tests;

use std::cell::Cell;

pub(crate) use self::candidates::MAX_RESULTS;
use self::{candidates::Alternative, search::Search, supply::Supply};
use super::{AllocatedDevice, ClaimSpec, Devices};
use crate::{Name, Node, filter_failure::Shortfall};

/// The devices that a scheduler has chosen for one claim: the name of a request and the id of a device for each.
pub type Proposal = Vec<(Name, Name)>;

/// What it costs to take a share of a device, given the class, the thousandths that are free and those that are taken.
/// Cheaper devices are tried first.
pub type DeviceCost<'a> = &'a dyn Fn(&Name, i64, i64) -> i64;

/// One claim to allocate.
pub(crate) struct Wanted<'a> {
    pub(crate) spec: &'a ClaimSpec,
    /// Only these devices may be allocated, and all of them must be.
    pub(crate) proposal: Option<&'a Proposal>,
    pub(crate) skipped_alternatives: usize,
    /// The operations that selectors may still take, for all of the pod's claims.
    pub(crate) selector_budget: &'a Cell<usize>,
}

/// One request of one claim.
struct Request<'a> {
    claim: usize,
    spec: &'a ClaimSpec,
    /// Those that counting has not ruled out, in order of preference.
    alternatives: Vec<Alternative<'a>>,
}

/// The devices for each of `claims`. The search takes what it uses from `steps`, and is cut off when none are left.
pub(crate) fn allocate(
    claims: &[Wanted],
    node: &Node,
    devices: &Devices,
    cost: DeviceCost,
    steps: &mut usize,
) -> Result<Vec<Vec<AllocatedDevice>>, Shortfall> {
    let supply = Supply::on(node, devices);
    let mut requests = Vec::new();
    for (claim, wanted) in claims.iter().enumerate() {
        for all in wanted.spec.alternatives() {
            let alternatives = candidates::alternatives(all, wanted, &supply, devices, cost)?;
            requests.push(Request { claim, spec: wanted.spec, alternatives });
        }
    }
    Search::new(&requests, supply, steps).solve(claims.len())
}
