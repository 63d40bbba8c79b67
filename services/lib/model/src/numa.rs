//! Predicts where a kubelet will put a pod among a node's NUMA zones, and whether it will reject it.

mod ledger;
#[cfg(test)]
mod tests;

use self::ledger::available;
use crate::{
    Cluster, Details, FilterFailure, Name, NodeId, Resources, Zone,
    resources::{CPU, MEMORY, is_reclaimed},
};

/// Sets of several zones are tried among so many at most. A kubelet allows 8 unless it is told otherwise.
const MAX_COMBINED_ZONES: usize = 12;

/// What a pod takes in each zone, by the zone's id.
pub type Zones = Vec<(u32, Resources)>;

/// What a pod may need of NUMA zones.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Alignment {
    /// In the order that they start.
    pub containers: Vec<Container>,
    /// Its QoS class is Guaranteed.
    pub is_guaranteed: bool,
    /// What it asks of Katalyst.
    pub binding: NumaBinding,
    /// What a binding covers beside CPU and memory.
    pub also_bound: Vec<Name>,
}

/// One container's requests.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Container {
    /// What it requests.
    pub requests: Resources,
    /// It is an init container that ends before the next one starts.
    pub is_passing: bool,
}

/// Katalyst's `numa_binding` and `numa_exclusive`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum NumaBinding {
    /// Only the kubelet's policy counts.
    #[default]
    None,
    /// Each container stays in one zone.
    Bound,
    /// The pod has its zones to itself.
    Exclusive,
}

/// The kubelet's policies that reject pods.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Policy {
    SingleZone,
    FewestZones,
}

fn policy(details: &Details) -> Option<Policy> {
    match details.topology_policy.as_str() {
        name if name.starts_with("SingleNUMANode") => Some(Policy::SingleZone),
        name if name.starts_with("Restricted") => Some(Policy::FewestZones),
        _ => None,
    }
}

pub(crate) fn is_strict(details: &Details) -> bool {
    policy(details).is_some() && !details.zones.is_empty()
}

pub(crate) fn predict(alignment: &Alignment, id: NodeId, cluster: &Cluster) -> Result<Zones, FilterFailure> {
    let details =
        cluster.report(id).map(|report| &*report.details).filter(|details| !details.zones.is_empty());
    let Some(details) = details else {
        return if alignment.binding == NumaBinding::None {
            Ok(Zones::new())
        } else {
            Err(FilterFailure::Numa)
        };
    };
    if alignment.total(details).is_empty() {
        return Ok(Zones::new());
    }
    let before = available(details, id, cluster);
    let after = alignment.seat(details, before.clone()).ok_or(FilterFailure::Numa)?;
    let taken =
        details.zones.iter().zip(before.iter().zip(&after)).map(|(zone, (a, b))| (zone.id, a.minus(b)));
    Ok(taken.filter(|(_, taken)| !taken.is_empty()).collect())
}

impl Alignment {
    fn binds(&self, resource: &str) -> bool {
        self.binding != NumaBinding::None
            && (resource == CPU
                || resource == MEMORY
                || is_reclaimed(resource)
                || self.also_bound.iter().any(|name| name == resource))
    }

    /// The container's requests that must be met within zones on this node.
    fn aligned(&self, container: &Container, details: &Details) -> Resources {
        let has_own_cpus =
            self.is_guaranteed && container.requests.get(CPU).is_some_and(|cpu| cpu % 1000 == 0);
        let is_pinned = |name: &str| match name {
            CPU => has_own_cpus && details.pins_cpus != Some(false),
            _ if name == MEMORY || name.starts_with("hugepages-") => {
                details.pins_memory.map_or(has_own_cpus, |pins| pins && self.is_guaranteed)
            }
            _ => !is_reclaimed(name),
        };
        container.requests.filter(|name, amount| {
            amount > 0
                && (self.binds(name) || policy(details).is_some() && is_pinned(name))
                && details.zones.iter().any(|zone| zone.allocatable.get(name).is_some())
        })
    }

    /// The most that is aligned at any one time.
    fn total(&self, details: &Details) -> Resources {
        let (mut running, mut peak) = (Resources::default(), Resources::default());
        for container in &self.containers {
            let with_it = running.plus(&self.aligned(container, details));
            peak = peak.max(&with_it);
            if !container.is_passing {
                running = with_it;
            }
        }
        peak
    }

    /// What is left of `free`, by zone, once the pod has been admitted.
    fn seat(&self, details: &Details, mut free: Vec<Resources>) -> Option<Vec<Resources>> {
        let is_exclusive = self.binding == NumaBinding::Exclusive;
        if is_exclusive || details.topology_policy.ends_with("PodLevel") {
            let total = self.total(details);
            let zones = self.choose(&total, &[], details, &free)?;
            take(&total, &zones, &mut free);
            for &zone in zones.iter().filter(|_| is_exclusive) {
                free[zone] = free[zone].filter(|name, _| !self.binds(name));
            }
            return Some(free);
        }
        // What an init container leaves is reused, so the next one that wants any of it must use the same zones.
        let (mut reusable, mut reused_zones) = (Resources::default(), Vec::new());
        for container in &self.containers {
            let wanted = self.aligned(container, details);
            if wanted.is_empty() {
                continue;
            }
            let is_tied = wanted.iter().any(|(name, _)| reusable.get(name).is_some());
            let zones = self.choose(&wanted, if is_tied { &reused_zones } else { &[] }, details, &free)?;
            if container.is_passing {
                (reusable, reused_zones) = (reusable.max(&wanted), zones);
            } else {
                take(&wanted, &zones, &mut free);
                reusable = reusable.minus(&wanted);
            }
        }
        take(&reusable, &reused_zones, &mut free);
        Some(free)
    }

    /// The indices of the lowest zones that may hold `wanted`, among which must be all of `including`.
    fn choose(
        &self,
        wanted: &Resources,
        including: &[usize],
        details: &Details,
        free: &[Resources],
    ) -> Option<Vec<usize>> {
        let zones = &details.zones;
        let fewest = wanted.iter().map(|(name, amount)| fewest_zones(name, amount, zones));
        let (least, most) = (fewest.clone().min()?, fewest.max()?);
        let size = match (policy(details), self.binding) {
            (Some(Policy::SingleZone), _) | (_, NumaBinding::Bound) => 1,
            // The kubelet wants one set that is the smallest for every resource.
            (Some(Policy::FewestZones), _) if least != most => return None,
            _ => most,
        };
        let is_untouched = |&index: &usize| {
            zones[index].allocatable.minus(&free[index]).iter().all(|(name, _)| !self.binds(name))
        };
        let per_socket = |zone: &Zone| zones.iter().filter(|other| other.socket == zone.socket).count();
        let suits_exclusive = |set: &[usize]| {
            set.iter().all(is_untouched)
                && (size > per_socket(&zones[set[0]])
                    || set.iter().all(|&at| zones[at].socket == zones[set[0]].socket))
        };
        sets(zones.len(), size).find(|set| {
            including.iter().all(|index| set.contains(index))
                && wanted.minus(&Resources::total(set.iter().map(|&index| &free[index]))).is_empty()
                && (self.binding != NumaBinding::Exclusive || suits_exclusive(set))
        })
    }
}

/// How many zones it would take if they were all empty.
fn fewest_zones(resource: &str, amount: i64, zones: &[Zone]) -> usize {
    let size = |zone: &Zone| zone.capacity.get(resource).or(zone.allocatable.get(resource)).unwrap_or(0);
    let mut sizes: Vec<_> = zones.iter().map(size).collect();
    sizes.sort_unstable_by(|a, b| b.cmp(a));
    let totals =
        sizes.iter().scan(0_i64, |total, &size| Some(std::mem::replace(total, total.saturating_add(size))));
    totals.take_while(|&before| before < amount).count()
}

/// Every set of `size` indices below `count`, in the kubelet's order.
fn sets(count: usize, size: usize) -> impl Iterator<Item = Vec<usize>> {
    let singles = (0..count).filter(move |_| size == 1).map(|index| vec![index]);
    let masks = 0..if size > 1 { 1_u32 << count.min(MAX_COMBINED_ZONES) } else { 0 };
    let members = |mask: u32| (0..MAX_COMBINED_ZONES).filter(|index| mask >> index & 1 == 1).collect();
    singles.chain(masks.filter(move |mask| mask.count_ones() as usize == size).map(members))
}

/// Fills the zones in order.
fn take(wanted: &Resources, zones: &[usize], free: &mut [Resources]) {
    let mut left = wanted.clone();
    for &zone in zones {
        (free[zone], left) = (free[zone].minus(&left), left.minus(&free[zone]));
    }
}
