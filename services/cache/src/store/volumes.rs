//! Claims, volumes and classes, and what they mean for a pod.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex, PoisonError},
};

use foldhash::{HashMap, HashSet};
use ullage_k8s::{
    Condition, Pod,
    storage::{Capacity, Claim, Class, Volume},
};
use ullage_model::{
    ClaimRequest, LabelSelector, Mount, Name, NodeSelector, NodeSelectorTerm, Operator, Requirement, Shared,
    VolumeShape,
};

use crate::reason::Reason;

/// The requests of this many kinds of claim are cached.
const MAX_KINDS: usize = 1024;

/// The storage objects of the cluster.
#[derive(Default)]
pub(crate) struct Volumes {
    /// By `NAMESPACE/NAME`.
    claims: HashMap<Name, Claim>,
    classes: HashMap<Name, Class>,
    /// The drivers that provision volumes only where they have reported capacity.
    reporting_drivers: HashSet<Name>,
    capacities: BTreeMap<Name, Capacity>,
    volumes: HashMap<Name, Volume>,
    /// By claim: the volumes whose `claimRef` names it.
    pre_bound: HashMap<Name, BTreeSet<Name>>,
    /// What claims of each kind ask for. It may list every node, so it is worked out once and shared.
    requests: Mutex<HashMap<RequestKey, Arc<ClaimRequest>>>,
}

/// A claim's shape and selector, and the bytes that its pod's other new volumes take from the same storage.
type RequestKey = (VolumeShape, LabelSelector, i64);

impl Volumes {
    pub(crate) fn volume(&self, name: &str) -> Option<&Volume> {
        self.volumes.get(name)
    }

    pub(crate) fn claim(&self, key: &str) -> Option<&Claim> {
        self.claims.get(key)
    }

    pub(crate) fn set_claim(&mut self, key: Name, claim: Option<Claim>) {
        match claim {
            Some(claim) => self.claims.insert(key, claim),
            None => self.claims.remove(&key),
        };
    }

    /// Returns the claims of the class.
    pub(crate) fn set_class(&mut self, name: &Name, class: Option<Class>) -> Vec<Name> {
        match class {
            Some(class) => self.classes.insert(name.clone(), class),
            None => self.classes.remove(name),
        };
        self.requests = Mutex::default();
        self.claims
            .values()
            .filter(|claim| claim.shape.class == *name)
            .map(|claim| claim.key.clone())
            .collect()
    }

    pub(crate) fn set_driver(&mut self, name: Name, reports_capacity: bool) {
        if reports_capacity {
            self.reporting_drivers.insert(name);
        } else {
            self.reporting_drivers.remove(&name);
        }
        self.requests = Mutex::default();
    }

    /// Says whether that changed anything.
    pub(crate) fn set_capacity(&mut self, key: Name, capacity: Option<Capacity>) -> bool {
        if self.capacities.get(&key) == capacity.as_ref() {
            return false;
        }
        match capacity {
            Some(capacity) => self.capacities.insert(key, capacity),
            None => self.capacities.remove(&key),
        };
        self.requests = Mutex::default();
        true
    }

    /// Returns the claims that the volume was or is for.
    pub(crate) fn set_volume(&mut self, name: &Name, volume: Option<Volume>) -> Vec<Name> {
        let before = self.volumes.remove(name).and_then(|old| old.claim).map(|(claim, _)| claim);
        if let Some(claim) = &before
            && self.pre_bound.get_mut(claim).is_some_and(|names| names.remove(name) && names.is_empty())
        {
            self.pre_bound.remove(claim);
        }
        let after = volume.as_ref().and_then(|volume| volume.claim.clone()).map(|(claim, _)| claim);
        if let Some(claim) = &after {
            self.pre_bound.entry(claim.clone()).or_default().insert(name.clone());
        }
        self.volumes.extend(volume.map(|volume| (name.clone(), volume)));
        before.into_iter().chain(after).collect()
    }

    /// The volume that is bound to the claim, or is about to be.
    pub(crate) fn volume_of(&self, claim: &Claim) -> Option<&Volume> {
        if let Some(name) = &claim.volume {
            return self.volumes.get(name);
        }
        let mut pre_bound = self.pre_bound.get(&claim.key)?.iter().filter_map(|name| self.volumes.get(name));
        pre_bound.find(|volume| {
            volume.claim.as_ref().is_some_and(|(_, uid)| uid.is_empty() || *uid == claim.uid)
                && volume.model.shape.bytes >= claim.shape.bytes
        })
    }

    /// What the claim counts as on a node. Until it has a volume, it stands for one of its class's driver.
    pub(crate) fn mount(&self, key: &Name) -> Mount {
        let claim = self.claims.get(key);
        let (driver, handle) =
            match claim.filter(|claim| claim.volume.is_some()).and_then(|it| self.volume_of(it)) {
                Some(volume) => (Some(&volume.driver), volume.name.clone()),
                None => (
                    claim.and_then(|claim| self.classes.get(&claim.shape.class)).map(|it| &it.driver),
                    key.clone(),
                ),
            };
        Mount {
            claim: key.clone(),
            driver: driver.cloned().unwrap_or_default(),
            handle,
            chosen: Name::default(),
        }
    }

    /// The pod's claims for a scheduler, or why no node would do.
    pub(crate) fn resolve(&self, pod: &Pod) -> Result<Vec<ullage_model::Claim>, Condition> {
        let resolve = |named: &ullage_k8s::ClaimRef| {
            let resolved = match self.claims.get(&named.key) {
                None => Err("does not exist"),
                Some(claim) if named.is_ephemeral && !claim.owners.contains(&pod.uid) => {
                    Err("was made for another pod")
                }
                Some(claim) => self.for_scheduler(claim, pod),
            };
            resolved.map_err(|why| {
                Reason::VolumeNotReady.with(format!("pod {}: the claim {} {why}", pod.name, named.key))
            })
        };
        pod.claims.iter().map(resolve).collect()
    }

    fn for_scheduler(&self, claim: &Claim, pod: &Pod) -> Result<ullage_model::Claim, &'static str> {
        if claim.is_unusable {
            return Err("is being deleted, or has lost its volume");
        }
        let (mount, is_exclusive) =
            (self.mount(&claim.key), claim.shape.modes.iter().any(|it| it == "ReadWriteOncePod"));
        let with = |nodes, request| Ok(ullage_model::Claim { mount, is_exclusive, nodes, wanted: request });
        if claim.is_bound {
            let volume = self.volume_of(claim).ok_or("is bound to a volume that does not exist")?;
            return with(volume.model.nodes.iter().chain(&volume.zones).cloned().collect(), None);
        }
        let class = self
            .classes
            .get(&claim.shape.class)
            .filter(|class| class.waits_for_consumer && claim.volume.is_none());
        let class = class.ok_or("is not bound yet, and has no StorageClass that waits for a pod")?;
        match (&claim.selected_node, self.volume_of(claim)) {
            (Some(node), _) => {
                let term = NodeSelectorTerm {
                    fields: vec![Requirement::one_of("metadata.name", [node.clone()])],
                    labels: vec![],
                };
                // The volume is to be made, so it asks for none of those that exist.
                let no_volume = LabelSelector(vec![Requirement::one_of("", [""; 0])]);
                let request = self.request((claim.shape.clone(), no_volume, 0), class);
                if request.provision_on.is_none() {
                    return Err("awaits a volume that its class cannot make");
                }
                with(vec![NodeSelector { terms: vec![term] }], Some(request))
            }
            (None, Some(volume)) => with(volume.model.nodes.iter().cloned().collect(), None),
            (None, None) => {
                let key = (claim.shape.clone(), claim.selector.clone(), self.bytes_beside(claim, pod));
                with(Vec::new(), Some(self.request(key, class)))
            }
        }
    }

    /// What the pod's other new claims of this class take wherever `claim` is provisioned. Claims choose among the
    /// available volumes smallest first. So if `claim` finds none, nor do those after it, while those before it may.
    fn bytes_beside(&self, claim: &Claim, pod: &Pod) -> i64 {
        let (mut bytes, mut is_after) = (0_i64, false);
        for other in pod.claims.iter().filter_map(|named| self.claims.get(&named.key)) {
            if other.key == claim.key {
                is_after = true;
            } else if other.shape.class == claim.shape.class
                && (other.shape.bytes, is_after) > (claim.shape.bytes, false)
                && self.may_be_provisioned(other)
            {
                bytes = bytes.saturating_add(other.shape.bytes);
            }
        }
        bytes
    }

    /// Whether nothing has been chosen for the claim yet. Provisioners refuse a claim that has a selector.
    fn may_be_provisioned(&self, claim: &Claim) -> bool {
        claim.volume.is_none()
            && claim.selected_node.is_none()
            && claim.selector.0.is_empty()
            && self.volume_of(claim).is_none()
    }

    fn request(&self, key: RequestKey, class: &Class) -> Arc<ClaimRequest> {
        let mut known = self.requests.lock().unwrap_or_else(PoisonError::into_inner);
        if known.len() >= MAX_KINDS {
            known.clear();
        }
        let request = known.entry(key).or_insert_with_key(|(shape, selector, beside)| {
            let provision_on = self.provision_on(shape.bytes, *beside, class);
            Arc::new(ClaimRequest { shape: shape.clone(), selector: selector.clone(), provision_on }).shared()
        });
        request.clone()
    }

    /// Where a volume of `bytes` can be made together with others that take `beside`.
    fn provision_on(&self, bytes: i64, beside: i64, class: &Class) -> Option<Vec<NodeSelector>> {
        let mut selectors = Vec::from_iter(class.nodes.clone());
        if self.reporting_drivers.contains(&class.driver) {
            let large_enough = self.capacities.values().filter(|it| {
                let holds_all = it.total_bytes.is_none_or(|total| total >= bytes.saturating_add(beside));
                it.class == class.name && it.bytes >= Some(bytes) && (beside == 0 || holds_all)
            });
            selectors
                .extend(any_of(large_enough.filter_map(|capacity| Some(&capacity.nodes.as_ref()?.0[..]))));
        }
        (!class.driver.is_empty()).then_some(selectors)
    }
}

/// `None` if one of them matches every node. A driver of local disks has one for each node, and those are merged.
fn any_of<'a>(alternatives: impl Iterator<Item = &'a [Requirement]>) -> Option<NodeSelector> {
    let (mut terms, mut by_key) = (Vec::new(), BTreeMap::<&Name, Vec<Name>>::new());
    for requirements in alternatives {
        match requirements {
            [] => return None,
            [Requirement { key, operator: Operator::In, values }] => {
                by_key.entry(key).or_default().extend_from_slice(values)
            }
            _ => terms.push(requirements.to_vec()),
        }
    }
    terms.extend(by_key.into_iter().map(|(key, values)| vec![Requirement::one_of(key.clone(), values)]));
    Some(NodeSelector {
        terms: terms.into_iter().map(|labels| NodeSelectorTerm { labels, fields: Vec::new() }).collect(),
    })
}
