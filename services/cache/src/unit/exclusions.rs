//! The victims and nodes that have just failed for a unit, so that its next placement is a different one.

use std::{fmt::Write, sync::Arc, time::Duration};

use tokio::time::Instant;
use ullage_model::{ClaimRequest, Name, NodeSelector, NodeSelectorTerm, Operator, Requirement, Unit};

/// Counted from the unit's last failure. It is longer than any backoff, so that the unit gets through all its choices.
const LIFETIME: Duration = Duration::from_secs(90);
/// A unit that has excluded this many starts again with none.
const MAX_EXCLUDED: usize = 256;

#[derive(Debug)]
pub(super) struct Exclusions {
    until: Instant,
    /// The UIDs of the pods whose eviction was refused.
    victims: Vec<Name>,
    last_refusal: String,
    /// The nodes for which a provisioner could not make a volume.
    nodes: Vec<Name>,
}

impl Exclusions {
    /// Makes or extends the exclusions in `slot`, so that one more can be added.
    pub(super) fn renew(slot: &mut Option<Self>, now: Instant) -> &mut Self {
        slot.take_if(|it| it.victims.len() + it.nodes.len() >= MAX_EXCLUDED);
        let empty =
            || Self { until: now, victims: Vec::new(), last_refusal: String::new(), nodes: Vec::new() };
        let exclusions = slot.get_or_insert_with(empty);
        exclusions.until = now + LIFETIME;
        exclusions
    }

    pub(super) fn add_victim(&mut self, uid: Name, refusal: String) {
        self.victims.push(uid);
        self.last_refusal = refusal;
    }

    pub(super) fn add_node(&mut self, node: Name) {
        self.nodes.push(node);
    }

    pub(super) fn deadline(&self) -> Instant {
        self.until
    }

    pub(super) fn apply_to(&self, unit: &mut Unit) {
        unit.spared.clone_from(&self.victims);
        if self.nodes.is_empty() {
            return;
        }
        let not_these = Requirement {
            key: "metadata.name".into(),
            operator: Operator::NotIn,
            values: self.nodes.clone(),
        };
        let other_nodes =
            NodeSelector { terms: vec![NodeSelectorTerm { fields: vec![not_these], labels: vec![] }] };
        // Claims that shared a request go on sharing one, which keeps the unit's message small.
        let mut narrowed = Vec::<(Arc<ClaimRequest>, Arc<ClaimRequest>)>::new();
        let claims = unit.members.iter_mut().flat_map(|member| &mut member.claims);
        for request in claims.filter_map(|claim| claim.wanted.as_mut()) {
            if let Some((_, new)) = narrowed.iter().find(|(old, _)| Arc::ptr_eq(old, request)) {
                *request = new.clone();
                continue;
            }
            let old = request.clone();
            if let Some(selectors) = &mut Arc::make_mut(request).provision_on {
                selectors.push(other_nodes.clone());
            }
            narrowed.push((old, request.clone()));
        }
    }

    pub(super) fn explain(&self, message: &mut String) {
        let Self { victims, last_refusal, nodes, .. } = self;
        if !nodes.is_empty() {
            let _ = write!(message, "; provisioning a volume has just failed on {} node(s)", nodes.len());
        }
        if !victims.is_empty() {
            let _ = write!(message, "; {} pod(s) could not be preempted: {last_refusal}", victims.len());
        }
    }
}
