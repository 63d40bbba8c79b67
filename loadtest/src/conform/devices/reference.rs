//! A plain exhaustive allocator for the objects that this comparison makes. It shares no code with Ullage.
//!
//! It fills the clusters, and it can answer as a scheduler would that ignored one [`Feature`].

use std::{cell::RefCell, collections::BTreeSet, ptr};

use serde_json::{Value, json};

use super::{
    claims::{Case, claim_of},
    inventory::{Amounts, Device, Inventory, amount, entries, selects},
    selectors::{Class, EXTENDED, FABRIC, SELECTORS},
};
use crate::json::{items, text};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub(super) enum Feature {
    SeveralSlices,
    OldGeneration,
    ClassSelectors,
    CelQuantities,
    CelVersions,
    CelStrings,
    CelLists,
    CelOptionals,
    CelBind,
    SeveralClaims,
    SeveralRequests,
    Count,
    All,
    FirstAvailable,
    MatchAttribute,
    DistinctAttribute,
    AdminAccess,
    DeviceInUse,
    SharedClaim,
    NodeSelector,
    AllNodes,
    PerDeviceNodeSelection,
    Counters,
    Taints,
    Tolerations,
    CapacityFilter,
    Shares,
    ConsumedCapacity,
    RequestPolicy,
    ExtendedResource,
    DevicePlugin,
}

pub(super) struct Answer<'a> {
    /// `None` if the pod does not fit.
    pub(super) picks: Option<Vec<Pick<'a>>>,
    /// The features that came up on the way.
    pub(super) involved: BTreeSet<Feature>,
}

/// A device for a request.
#[derive(Clone)]
pub(super) struct Pick<'a> {
    pub(super) device: &'a Device<'a>,
    /// With its alternative, as a result names it.
    pub(super) request: String,
    pub(super) is_admin: bool,
    /// Of a shared device.
    pub(super) consumed: Amounts<'a>,
    claim: usize,
}

/// One way to satisfy a request.
struct Alternative<'a> {
    candidates: Vec<Pick<'a>>,
    count: usize,
}

struct Search<'a> {
    inventory: &'a Inventory<'a>,
    node: usize,
    claims: Vec<Value>,
    ignored: Option<Feature>,
    involved: RefCell<BTreeSet<Feature>>,
}

/// Allocates the pod's claims on the node with this index.
pub(super) fn allocate<'a>(
    inventory: &'a Inventory,
    case: &Case,
    node: usize,
    ignored: Option<Feature>,
) -> Answer<'a> {
    let mut search =
        Search { inventory, node, claims: case.claims.clone(), ignored, involved: RefCell::default() };
    Answer { picks: search.run(case), involved: search.involved.into_inner() }
}

impl<'a> Search<'a> {
    /// Notes that the feature has come up, and says whether to obey it.
    fn obeys(&self, feature: Feature) -> bool {
        self.involved.borrow_mut().insert(feature);
        self.ignored != Some(feature)
    }

    /// The first of several, if `feature` is ignored.
    fn each<'b>(&self, list: &'b [Value], feature: Feature) -> &'b [Value] {
        if list.len() > 1 && !self.obeys(feature) { &list[..1] } else { list }
    }

    fn run(&mut self, case: &Case) -> Option<Vec<Pick<'a>>> {
        if let Some(claim) = &case.shared
            && self.obeys(Feature::SharedClaim)
            && !selects(
                &claim["status"]["allocation"]["nodeSelector"],
                &self.inventory.cluster.nodes[self.node],
            )
        {
            return None;
        }
        let extended = self.extended_requests(&case.pod)?;
        self.claims.extend((!extended.is_empty()).then(|| claim_of("extended", extended)));
        let mut requests = Vec::new();
        for (index, claim) in self.each(&self.claims, Feature::SeveralClaims).iter().enumerate() {
            for request in self.each(items(&claim["spec"]["devices"]["requests"]), Feature::SeveralRequests) {
                let name = text(&request["name"]);
                let exactly = request.get("exactly").map(|it| (name.to_owned(), it));
                let listed = self.each(items(&request["firstAvailable"]), Feature::FirstAvailable);
                let listed = listed.iter().map(|it| (format!("{name}/{}", text(&it["name"])), it));
                let alternatives = exactly.into_iter().chain(listed);
                requests
                    .push(Vec::from_iter(alternatives.map(|(name, it)| self.alternative(index, &name, it))));
            }
        }
        let mut picks = Vec::new();
        self.satisfy(&requests, &mut picks).then(|| picks.into_iter().cloned().collect())
    }

    /// `None` if a device plugin serves one of the pod's resources on the node, and has too little.
    fn extended_requests(&self, pod: &Value) -> Option<Vec<Value>> {
        let cluster = self.inventory.cluster;
        let node = &cluster.nodes[self.node];
        let mut requests = Vec::new();
        for (resource, class) in EXTENDED {
            let total = |pod: &Value| -> i64 {
                items(&pod["spec"]["containers"])
                    .iter()
                    .map(|it| amount(&it["resources"]["limits"][resource]))
                    .sum()
            };
            let (count, allocatable) = (total(pod), amount(&node["status"]["allocatable"][resource]));
            if count == 0 {
                continue;
            } else if allocatable > 0 && self.obeys(Feature::DevicePlugin) {
                let here = cluster
                    .plugin_pods
                    .iter()
                    .filter(|it| it["spec"]["nodeName"] == node["metadata"]["name"]);
                (count + here.map(total).sum::<i64>() <= allocatable).then_some(())?;
            } else {
                self.obeys(Feature::ExtendedResource).then_some(())?;
                requests.push(json!({"name": class, "exactly": {"deviceClassName": class, "count": count}}));
            }
        }
        Some(requests)
    }

    fn alternative(&self, claim: usize, name: &str, request: &Value) -> Alternative<'a> {
        let class = Class::named(text(&request["deviceClassName"]));
        let is_admin = request["adminAccess"] == true && self.obeys(Feature::AdminAccess);
        let of_class = self
            .inventory
            .devices
            .iter()
            .filter(|it| it.id[0] == class.driver && class.types.contains(&it.kind));
        let matching = of_class.filter(|it| self.is_offered(it) && self.is_selected(it.spec, class, request));
        let matching = Vec::from_iter(matching.filter_map(|device| {
            Some(Pick {
                device,
                request: name.into(),
                is_admin,
                consumed: self.consumed(device, request)?,
                claim,
            })
        }));
        let count = match request["count"].as_u64() {
            Some(count) if count > 1 && self.obeys(Feature::Count) => count as usize,
            _ if request["allocationMode"] == "All" && self.obeys(Feature::All) => matching.len().max(1),
            _ => 1,
        };
        let candidates = matching.into_iter().filter(|it| self.tolerates(it.device, request)).collect();
        Alternative { candidates, count }
    }

    fn is_offered(&self, device: &Device) -> bool {
        let reaches = device.reaches[self.node];
        let reaches = if ptr::eq(device.reach, device.spec) {
            !self.obeys(Feature::PerDeviceNodeSelection) || reaches
        } else if device.id[0] != FABRIC {
            reaches
        } else if device.reach["allNodes"] == true {
            self.obeys(Feature::AllNodes)
        } else {
            !self.obeys(Feature::NodeSelector) || reaches
        };
        reaches
            && if device.is_old {
                !self.obeys(Feature::OldGeneration)
            } else {
                device.is_in_first_slice || self.obeys(Feature::SeveralSlices)
            }
    }

    fn is_selected(&self, device: &Value, class: &Class, request: &Value) -> bool {
        let is_asked =
            |expression| items(&request["selectors"]).iter().any(|it| it["cel"]["expression"] == expression);
        let mut selectors = SELECTORS.iter().filter(|it| is_asked(it.expression));
        class.narrowed.is_none_or(|it| !self.obeys(Feature::ClassSelectors) || (it.matches)(device))
            && selectors.all(|it| !self.obeys(it.feature) || (it.matches)(device))
    }

    fn tolerates(&self, device: &Device, request: &Value) -> bool {
        items(&device.spec["taints"]).iter().all(|taint| {
            let tolerates = |it: &Value| {
                self.obeys(Feature::Tolerations)
                    && ["key", "effect"].iter().all(|key| it[key].is_null() || it[key] == taint[key])
                    && (it["operator"] == "Exists" || it["value"] == taint["value"])
            };
            !self.obeys(Feature::Taints) || items(&request["tolerations"]).iter().any(tolerates)
        })
    }

    /// What a share of the device would take. `None` if its capacities rule the request out.
    fn consumed(&self, device: &'a Device, request: &Value) -> Option<Amounts<'a>> {
        let (capacities, asked) = (&device.spec["capacity"], &request["capacity"]["requests"]);
        if !device.is_shared {
            let is_enough = |(name, it): (&str, _)| amount(it) <= amount(&capacities[name]["value"]);
            let fits =
                asked.is_null() || !self.obeys(Feature::CapacityFilter) || entries(asked).all(is_enough);
            return fits.then(Amounts::new);
        }
        entries(asked).all(|(name, _)| !capacities[name].is_null()).then_some(())?;
        let consume = |(name, capacity): (&'a str, &Value)| {
            let policy = capacity
                .get("requestPolicy")
                .filter(|it| !it.is_null() && self.obeys(Feature::RequestPolicy));
            let consumed = match (asked.get(name).map(amount), policy) {
                (None, None) => amount(&capacity["value"]),
                (None, Some(policy)) => amount(&policy["default"]),
                (Some(asked), None) => asked,
                (Some(asked), Some(policy)) => round_up(asked, policy)?,
            };
            Some((name, consumed))
        };
        entries(capacities).map(consume).collect()
    }

    fn satisfy<'b>(&self, requests: &'b [Vec<Alternative<'a>>], picks: &mut Vec<&'b Pick<'a>>) -> bool {
        let Some((alternatives, rest)) = requests.split_first() else { return true };
        alternatives.iter().any(|it| self.take(&it.candidates, it.count, rest, picks))
    }

    fn take<'b>(
        &self,
        candidates: &'b [Pick<'a>],
        count: usize,
        rest: &'b [Vec<Alternative<'a>>],
        picks: &mut Vec<&'b Pick<'a>>,
    ) -> bool {
        if count == 0 {
            return self.satisfy(rest, picks);
        }
        for (index, pick) in candidates.iter().enumerate() {
            if self.is_free(pick, picks)
                && self.has_counters(pick, picks)
                && self.meets_constraints(pick, picks)
            {
                picks.push(pick);
                // A shared device may be taken again.
                if self.take(&candidates[index..], count - 1, rest, picks) {
                    return true;
                }
                picks.pop();
            }
        }
        false
    }

    fn is_free(&self, pick: &Pick, picks: &[&Pick]) -> bool {
        let device = pick.device;
        let mut earlier = picks.iter().filter(|it| it.device.id == device.id);
        if device.is_shared && self.obeys(Feature::Shares) {
            let has_room = |(name, amount_asked): (&&str, &i64)| {
                let taken = earlier.clone().map(|it| &it.consumed).chain([&device.consumed]);
                let taken: i64 = taken.filter_map(|it| it.get(name)).sum();
                let taken = if taken > 0 && self.obeys(Feature::ConsumedCapacity) { taken } else { 0 };
                taken + amount_asked <= amount(&device.spec["capacity"][name]["value"])
            };
            return pick.consumed.iter().all(has_room);
        }
        earlier.all(|it| it.claim != pick.claim && (it.is_admin || pick.is_admin))
            && (pick.is_admin || !device.is_allocated || !self.obeys(Feature::DeviceInUse))
    }

    fn has_counters(&self, pick: &Pick, picks: &[&Pick]) -> bool {
        let device = pick.device;
        if device.counters.is_empty() || !self.obeys(Feature::Counters) {
            return true;
        }
        let allocated = self.inventory.devices.iter().filter(|it| it.is_allocated && it.id != device.id);
        let users =
            allocated.chain(picks.iter().map(|it| it.device)).filter(|it| ptr::eq(it.slice, device.slice));
        let users = Vec::from_iter(users.chain([device]));
        device.counters.keys().all(|name| {
            let used: i64 = users.iter().filter_map(|it| it.counters.get(name)).sum();
            used <= amount(&device.slice["sharedCounters"][0]["counters"][name]["value"])
        })
    }

    fn meets_constraints(&self, pick: &Pick, picks: &[&Pick]) -> bool {
        items(&self.claims[pick.claim]["spec"]["devices"]["constraints"]).iter().all(|constraint| {
            let names = items(&constraint["requests"]);
            let covers = |it: &Pick| {
                let request = it.request.split('/').next();
                it.claim == pick.claim
                    && (names.is_empty()
                        || names.iter().any(|name| *name == it.request || name.as_str() == request))
            };
            let (feature, name) = match constraint.get("matchAttribute") {
                Some(name) => (Feature::MatchAttribute, text(name)),
                None => (Feature::DistinctAttribute, text(&constraint["distinctAttribute"])),
            };
            if !covers(pick) || !self.obeys(feature) {
                return true;
            }
            let value = attribute(pick.device, name);
            let mut others = picks.iter().filter(|it| covers(it)).map(|it| attribute(it.device, name));
            !value.is_null() && others.all(|other| (other == value) == (feature == Feature::MatchAttribute))
        })
    }
}

/// A name in the driver's own domain is published without it.
fn attribute<'a>(device: &Device<'a>, name: &str) -> &'a Value {
    let short = name.strip_prefix(device.id[0]).and_then(|rest| rest.strip_prefix('/'));
    &device.spec["attributes"][short.unwrap_or(name)]
}

/// The least that a request policy allows, of what is enough.
fn round_up(asked: i64, policy: &Value) -> Option<i64> {
    let Some(range) = policy.get("validRange") else {
        return items(&policy["validValues"]).iter().map(amount).find(|&value| value >= asked);
    };
    let (min, step) = (amount(&range["min"]), amount(&range["step"]).max(1));
    let rounded = min + ((asked - min).max(0) + step - 1) / step * step;
    range.get("max").is_none_or(|max| rounded <= amount(max)).then_some(rounded)
}
