//! The devices that each request could take, if it were the pod's only one.

use super::{
    DeviceCost, Wanted,
    supply::{Amounts, Offered, Slot, Supply},
};
use crate::{
    Name, Resources,
    devices::{DeviceClass, DeviceRequest, DeviceSelector, Devices, Listed, WHOLE_DEVICE},
    filter_failure::{Cause, Shortfall},
};

/// The API server's limit on the results of one claim.
pub(crate) const MAX_RESULTS: usize = 32;

/// An exact request or one alternative, with enough free devices.
pub(super) struct Alternative<'a> {
    pub(super) request: &'a DeviceRequest,
    pub(super) count: usize,
    /// In the order in which they are tried.
    pub(super) candidates: Vec<Candidate>,
    /// Each candidate must be taken, once.
    pub(super) takes_all: bool,
}

#[derive(Clone)]
pub(super) struct Candidate {
    pub(super) slot: Slot,
    /// `None` for the whole device.
    pub(super) share: Option<Amounts>,
    pub(super) consumed: Option<Resources>,
}

/// Why a device does not match a request. A later variant says more about what would have to change.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Mismatch {
    Class,
    /// With the index of the request's selector.
    Selector(usize),
    /// With the index among the class's selectors and then the request's.
    Error(usize, Name),
    Capacity(Name),
    Attribute(Name),
    Unusable(String),
    Taint(Name),
}

/// The alternatives of one request that counting does not rule out. Fails if it rules out all.
pub(super) fn alternatives<'a>(
    all: &'a [DeviceRequest],
    wanted: &Wanted,
    supply: &Supply,
    devices: &Devices,
    cost: DeviceCost,
) -> Result<Vec<Alternative<'a>>, Shortfall> {
    let is_proposed =
        |it: &&DeviceRequest| wanted.proposal.is_none_or(|all| all.iter().any(|(name, _)| *name == it.name));
    let skipped = if wanted.proposal.is_some() { 0 } else { wanted.skipped_alternatives.min(all.len() - 1) };
    let (mut found, mut shortfall) = (Vec::new(), None);
    for request in all[skipped..].iter().filter(is_proposed) {
        match Alternative::of(request, wanted, supply, devices, cost) {
            Ok(alternative) => found.push(alternative),
            // A shortfall that evictions could cure must not be hidden by one that they could not.
            Err(Shortfall(Cause::NoMatch, _)) if matches!(&shortfall, Some(Shortfall(it, _)) if *it != Cause::NoMatch) =>
                {}
            Err(other) => shortfall = Some(other),
        }
    }
    let unproposed =
        || Shortfall(Cause::NoMatch, format!("request {}: no device was proposed", all[0].parent()));
    if found.is_empty() { Err(shortfall.unwrap_or_else(unproposed)) } else { Ok(found) }
}

impl<'a> Alternative<'a> {
    fn of(
        request: &'a DeviceRequest,
        wanted: &Wanted,
        supply: &Supply,
        devices: &Devices,
        cost: DeviceCost,
    ) -> Result<Self, Shortfall> {
        let fail = |cause, why: &str| Shortfall(cause, format!("request {}: {why}", request.name));
        let class =
            devices.class(&request.class).ok_or_else(|| fail(Cause::NoMatch, "its class does not exist"))?;
        let is_all = request.count == 0;
        if is_all
            && let Some(listed) =
                supply.devices.iter().map(|it| it.listed).find(|it| it.pool.problem.is_some())
        {
            let why = format!(
                "`All` needs every pool, and one {}",
                listed.pool.problem.as_deref().unwrap_or_default()
            );
            return Err(fail(Cause::NoMatch, &why));
        }
        // A proposal for `All` must not hide a device, so it is compared only with the result.
        let proposal = wanted.proposal.filter(|_| !is_all);
        let times_proposed = |id: &Name| {
            proposal.map_or(1, |all| all.iter().filter(|it| it.0 == request.name && it.1 == *id).count())
        };
        let (mut candidates, mut nearest) = (Vec::new(), Mismatch::Class);
        for (slot, offered) in supply.devices.iter().enumerate() {
            let times = times_proposed(&offered.device().id);
            match (times > 0).then(|| check(offered.listed, request, class, wanted)) {
                Some(Ok(consumed)) => {
                    let share = consumed.as_ref().map(|it| offered.amounts(it));
                    candidates.extend(std::iter::repeat_n(Candidate { slot, share, consumed }, times));
                }
                Some(Err(it @ (Mismatch::Taint(_) | Mismatch::Unusable(_) | Mismatch::Attribute(_))))
                    if is_all =>
                {
                    return Err(fail(Cause::NoMatch, &it.describe(request, class)));
                }
                Some(Err(mismatch)) => nearest = nearest.max(mismatch),
                None => {}
            }
        }

        let takes_all = is_all || proposal.is_some();
        let count = if is_all { candidates.len().max(1) } else { request.count as usize };
        if count > MAX_RESULTS {
            return Err(fail(Cause::NoMatch, &format!("a claim may have at most {MAX_RESULTS} devices")));
        }
        if candidates.len() < count && candidates.iter().all(|it| it.share.is_none()) {
            let why = match nearest {
                Mismatch::Class if !candidates.is_empty() => format!("it needs {count}, and fewer match"),
                nearest => nearest.describe(request, class),
            };
            return Err(fail(Cause::NoMatch, &why));
        }
        let offered = |candidate: &Candidate| &supply.devices[candidate.slot];
        let cause = in_use(candidates.iter().map(offered));
        if !request.is_admin {
            candidates.retain(|it| offered(it).times(it.share.as_ref()) > 0);
            let times =
                |it: &Candidate| if takes_all { 1 } else { offered(it).times(it.share.as_ref()).min(count) };
            if candidates.iter().map(times).sum::<usize>() < count {
                return Err(fail(cause, "those that match are in use"));
            }
            candidates.retain(|it| supply.has_counters_for(it.slot));
            if candidates.iter().map(times).sum::<usize>() < count {
                return Err(fail(cause, "other partitions have taken the counters"));
            }
        }
        candidates.sort_by_cached_key(|candidate| {
            let device = offered(candidate).device();
            let taken = device.thousandths(candidate.consumed.as_ref());
            let cost = device.is_shareable.then(|| cost(&request.class, devices.free_of(device), taken));
            // A part of a device goes before a whole one, and a whole one that could be shared goes last.
            (!device.binding_conditions.is_empty(), taken == WHOLE_DEVICE, cost)
        });
        Ok(Self { request, count, candidates, takes_all })
    }
}

/// The cause if too many of these devices are in use.
pub(super) fn in_use<'a>(mut devices: impl Iterator<Item = &'a Offered<'a>>) -> Cause {
    if devices.any(|it| it.device().node.is_empty()) { Cause::InUseAnywhere } else { Cause::InUse }
}

/// What the request would take of the device, if it matches. `None` is all of it.
fn check(
    listed: &Listed,
    request: &DeviceRequest,
    class: &DeviceClass,
    wanted: &Wanted,
) -> Result<Option<Resources>, Mismatch> {
    let device = &listed.device;
    for (index, selector) in selectors(request, class).enumerate() {
        if !selector
            .matches_within(device, wanted.selector_budget)
            .map_err(|error| Mismatch::Error(index, error))?
        {
            return Err(index.checked_sub(class.selectors.len()).map_or(Mismatch::Class, Mismatch::Selector));
        }
    }
    let consumed = device.shape().consumption(&request.capacity).map_err(Mismatch::Capacity)?;
    if let Some(it) = wanted
        .spec
        .constraints
        .iter()
        .find(|it| it.covers(request) && device.attribute(&it.attribute).is_none())
    {
        return Err(Mismatch::Attribute(it.attribute.clone()));
    }
    if let Some(problem) = listed.problem() {
        return Err(Mismatch::Unusable(problem));
    }
    match device.taints.iter().find(|taint| !request.tolerations.iter().any(|it| it.tolerates(taint))) {
        Some(taint) => Err(Mismatch::Taint(taint.key.clone())),
        None => Ok(consumed),
    }
}

fn selectors<'a>(
    request: &'a DeviceRequest,
    class: &'a DeviceClass,
) -> impl Iterator<Item = &'a DeviceSelector> {
    class.selectors.iter().chain(&request.selectors)
}

impl Mismatch {
    /// Names no device, so that nodes with the same mismatch are counted together.
    fn describe(&self, request: &DeviceRequest, class: &DeviceClass) -> String {
        match self {
            Self::Class => format!("none is in the class {}", request.class),
            Self::Selector(index) => format!("ruled out by the selector {}", request.selectors[*index]),
            Self::Error(index, error) => {
                let selector =
                    selectors(request, class).nth(*index).map(ToString::to_string).unwrap_or_default();
                format!("the selector {selector} fails: {error}")
            }
            Self::Capacity(name) => format!("a device cannot give that much {name}"),
            Self::Attribute(name) => format!("a device lacks the attribute {name}, which a constraint needs"),
            Self::Unusable(problem) => format!("a device matches, but {problem}"),
            Self::Taint(key) => format!("a device has the untolerated taint {key}"),
        }
    }
}
