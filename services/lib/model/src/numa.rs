//! The rules by which a kubelet puts a pod in NUMA zones, or rejects it.

use crate::{
    Details, Name, Resources, Zone,
    resources::{CPU, MEMORY, is_reclaimed},
};

/// Sets of several zones are drawn from at most this many. A kubelet allows 8 unless it is told otherwise.
const MAX_COMBINED_ZONES: usize = 12;

/// [`Alignment`] cannot gain a field, so a required policy is an entry of `also_bound` that no resource can be called.
const REQUIRED_POLICIES: [(Policy, &str); 2] =
    [(Policy::SingleNumaNode, "ullage:single-numa-node"), (Policy::Restricted, "ullage:restricted")];

/// What a pod takes in each zone, by the zone's id.
pub type Zones = Vec<(u32, Resources)>;

/// What a pod may need of NUMA zones.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Alignment {
    /// The pod's containers, in the order that they start.
    pub containers: Vec<Container>,
    /// The pod's QoS class is Guaranteed.
    pub is_guaranteed: bool,
    /// What the pod asks of Katalyst.
    pub binding: NumaBinding,
    /// What a binding covers besides CPU and memory.
    pub also_bound: Vec<Name>,
}

/// One container of a pod.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Container {
    /// The container's requests.
    pub requests: Resources,
    /// A non-sidecar init container, which ends before the next container starts.
    pub is_passing: bool,
}

impl Container {
    /// Whether this is an init container that ends before the next container starts.
    pub fn is_non_sidecar_init(&self) -> bool {
        self.is_passing
    }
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

/// The policy of the kubelet's topology manager.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Policy {
    /// Everything that is aligned must fit in one zone.
    SingleNumaNode,
    /// Everything that is aligned must fit in as few zones as it would on an empty node.
    Restricted,
    /// `none`, `best-effort` or an unknown policy. The kubelet rejects no pod.
    Permissive,
}

/// What the topology manager aligns as a whole.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Scope {
    Container,
    Pod,
}

/// The NUMA part of a node's report, with its topology policy parsed.
pub(crate) struct NodeTopology<'a> {
    policy: Policy,
    scope: Scope,
    pins_cpus: Option<bool>,
    pins_memory: Option<bool>,
    pub(crate) zones: &'a [Zone],
}

impl<'a> NodeTopology<'a> {
    /// `None` if the report has no zones.
    pub(crate) fn of(details: &'a Details) -> Option<Self> {
        let Details { topology_policy, pins_cpus, pins_memory, zones, .. } = details;
        if zones.is_empty() {
            return None;
        }
        let policy = if topology_policy.starts_with("SingleNUMANode") {
            Policy::SingleNumaNode
        } else if topology_policy.starts_with("Restricted") {
            Policy::Restricted
        } else {
            Policy::Permissive
        };
        let scope = if topology_policy.ends_with("PodLevel") { Scope::Pod } else { Scope::Container };
        Some(Self { policy, scope, pins_cpus: *pins_cpus, pins_memory: *pins_memory, zones })
    }
}

/// Whether the node's kubelet rejects pods that its NUMA zones cannot hold.
pub(crate) fn is_strict(details: &Details) -> bool {
    NodeTopology::of(details).is_some_and(|topology| topology.policy != Policy::Permissive)
}

impl Alignment {
    /// Keeps the pod to nodes whose kubelet pins CPUs, with this policy or a stricter one.
    pub fn require_policy(&mut self, policy: Policy) {
        let entries = REQUIRED_POLICIES.iter().filter(|(known, _)| *known == policy);
        self.also_bound.extend(entries.map(|(_, entry)| Name::new_static(entry)));
    }

    fn required_policy(&self) -> Option<Policy> {
        let is_listed = |entry: &str| self.also_bound.iter().any(|name| name == entry);
        REQUIRED_POLICIES.iter().find(|(_, entry)| is_listed(entry)).map(|&(policy, _)| policy)
    }

    /// Whether the pod can only go to a node that reports its zones.
    pub(crate) fn needs_zones(&self) -> bool {
        self.binding != NumaBinding::None || self.required_policy().is_some()
    }

    /// Whether the node's kubelet has the policy that the pod requires, if it requires one.
    pub(crate) fn accepts(&self, topology: &NodeTopology) -> bool {
        self.required_policy().is_none_or(|required| {
            topology.pins_cpus != Some(false) && [required, Policy::SingleNumaNode].contains(&topology.policy)
        })
    }

    pub(crate) fn binds(&self, resource: &str) -> bool {
        self.binding != NumaBinding::None
            && (resource == CPU
                || resource == MEMORY
                || is_reclaimed(resource)
                || self.also_bound.iter().any(|name| name == resource))
    }

    /// The container's requests that must be met within zones on this node.
    fn aligned(&self, container: &Container, topology: &NodeTopology) -> Resources {
        let has_own_cpus =
            self.is_guaranteed && container.requests.get(CPU).is_some_and(|cpu| cpu % 1000 == 0);
        let is_pinned = |name: &str| match name {
            CPU => has_own_cpus && topology.pins_cpus != Some(false),
            _ if name == MEMORY || name.starts_with("hugepages-") => {
                topology.pins_memory.map_or(has_own_cpus, |pins| pins && self.is_guaranteed)
            }
            _ => !is_reclaimed(name),
        };
        container.requests.filter(|name, amount| {
            amount > 0
                && (self.binds(name) || topology.policy != Policy::Permissive && is_pinned(name))
                && topology.zones.iter().any(|zone| zone.allocatable.get(name).is_some())
        })
    }

    /// The most that is aligned at any one time.
    pub(crate) fn total(&self, topology: &NodeTopology) -> Resources {
        let mut running = Resources::default();
        let mut peak = Resources::default();
        for container in &self.containers {
            let with_it = running.plus(&self.aligned(container, topology));
            peak = peak.max(&with_it);
            if !container.is_non_sidecar_init() {
                running = with_it;
            }
        }
        peak
    }

    /// What is left of `free`, by zone, once the pod has been admitted.
    pub(crate) fn admit(&self, topology: &NodeTopology, mut free: Vec<Resources>) -> Option<Vec<Resources>> {
        let is_exclusive = self.binding == NumaBinding::Exclusive;
        if is_exclusive || topology.scope == Scope::Pod {
            let total = self.total(topology);
            let zones = self.choose(&total, &[], topology, &free)?;
            take(&total, &zones, &mut free);
            if is_exclusive {
                for zone in zones {
                    free[zone] = free[zone].filter(|name, _| !self.binds(name));
                }
            }
            return Some(free);
        }
        // What an init container leaves is reused, so the next one that wants any of it must use the same zones.
        let mut reusable = Resources::default();
        let mut reused_zones = Vec::new();
        for container in &self.containers {
            let requests = self.aligned(container, topology);
            if requests.is_empty() {
                continue;
            }
            let reuses = requests.iter().any(|(name, _)| reusable.get(name).is_some());
            let zones = self.choose(&requests, if reuses { &reused_zones } else { &[] }, topology, &free)?;
            if container.is_non_sidecar_init() {
                reusable = reusable.max(&requests);
                reused_zones = zones;
            } else {
                take(&requests, &zones, &mut free);
                reusable = reusable.minus(&requests);
            }
        }
        take(&reusable, &reused_zones, &mut free);
        Some(free)
    }

    /// The indices of the lowest zones that may hold `requests`, among which must be all of `including`.
    fn choose(
        &self,
        requests: &Resources,
        including: &[usize],
        topology: &NodeTopology,
        free: &[Resources],
    ) -> Option<Vec<usize>> {
        let zones = topology.zones;
        let fewest = requests.iter().map(|(name, amount)| fewest_zones(name, amount, zones));
        let (least, most) = (fewest.clone().min()?, fewest.max()?);
        let size = match (topology.policy, self.binding) {
            (Policy::SingleNumaNode, _) | (_, NumaBinding::Bound) => 1,
            // The kubelet wants one set that is the smallest for every resource.
            (Policy::Restricted, _) if least != most => return None,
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
                && requests.minus(&Resources::total(set.iter().map(|&index| &free[index]))).is_empty()
                && (self.binding != NumaBinding::Exclusive || suits_exclusive(set))
        })
    }
}

/// How many zones `amount` would take if they were all empty.
fn fewest_zones(resource: &str, amount: i64, zones: &[Zone]) -> usize {
    let size = |zone: &Zone| zone.capacity.get(resource).or(zone.allocatable.get(resource)).unwrap_or(0);
    let mut sizes: Vec<_> = zones.iter().map(size).collect();
    sizes.sort_unstable_by(|a, b| b.cmp(a));
    let mut missing = amount;
    let mut count = 0;
    for size in sizes {
        if missing <= 0 {
            break;
        }
        missing -= size;
        count += 1;
    }
    count
}

/// Every set of `size` indices below `count`, in the kubelet's order.
fn sets(count: usize, size: usize) -> impl Iterator<Item = Vec<usize>> {
    let singles = (0..if size == 1 { count } else { 0 }).map(|index| vec![index]);
    let masks = 0..if size > 1 { 1_u32 << count.min(MAX_COMBINED_ZONES) } else { 0 };
    let members = |mask: u32| (0..MAX_COMBINED_ZONES).filter(|index| mask >> index & 1 == 1).collect();
    singles.chain(masks.filter(move |mask| mask.count_ones() as usize == size).map(members))
}

/// Fills the zones in order.
pub(crate) fn take(requests: &Resources, zones: &[usize], free: &mut [Resources]) {
    let mut left = requests.clone();
    for &zone in zones {
        (free[zone], left) = (free[zone].minus(&left), left.minus(&free[zone]));
    }
}
