//! What has just failed for a unit, so that its next plan is another one.

use std::{fmt::Write, sync::Arc, time::Duration};

use foldhash::HashMap;
use tokio::time::Instant;
use ullage_model::{ClaimRequest, Name, NodeSelector, NodeSelectorTerm, Operator, Requirement, Unit};

/// From a unit's last failure. It is longer than any backoff, so that the unit gets through all its choices.
const MEMORY: Duration = Duration::from_secs(90);
/// A unit that fails in more ways than this begins again.
const MAX_EACH: usize = 256;

#[derive(Default)]
pub(super) struct Exclusions(HashMap<Name, (Instant, Excluded)>);

#[derive(Default)]
struct Excluded {
    /// The UIDs of pods whose eviction was refused, and the last refusal.
    victims: Vec<Name>,
    refusal: String,
    /// Nodes for which a provisioner would make no volume.
    nodes: Vec<Name>,
}

impl Exclusions {
    pub(super) fn spare(&mut self, unit: &Name, victim: Name, refusal: String, now: Instant) {
        let excluded = self.renew(unit, now);
        excluded.victims.push(victim);
        excluded.refusal = refusal;
    }

    pub(super) fn provision_elsewhere(&mut self, unit: &Name, node: Name, now: Instant) {
        self.renew(unit, now).nodes.push(node);
    }

    fn renew(&mut self, unit: &Name, now: Instant) -> &mut Excluded {
        let (until, excluded) = self.0.entry(unit.clone()).or_insert_with(|| (now, Excluded::default()));
        *until = now + MEMORY;
        if excluded.victims.len() + excluded.nodes.len() >= MAX_EACH {
            *excluded = Excluded::default();
        }
        excluded
    }

    pub(super) fn apply_to(&self, unit: &mut Unit) {
        let Some((_, Excluded { victims, nodes, .. })) = self.0.get(&unit.key) else { return };
        unit.spared.clone_from(victims);
        let others =
            Requirement { key: "metadata.name".into(), operator: Operator::NotIn, values: nodes.clone() };
        let others = NodeSelector { terms: vec![NodeSelectorTerm { fields: vec![others], labels: vec![] }] };
        if nodes.is_empty() {
            return;
        }
        // Claims that shared what they ask for still do.
        let mut narrowed = Vec::<(Arc<ClaimRequest>, Arc<ClaimRequest>)>::new();
        let claims = unit.members.iter_mut().flat_map(|member| &mut member.claims);
        for wanted in claims.filter_map(|claim| claim.wanted.as_mut()) {
            if let Some((_, new)) = narrowed.iter().find(|(old, _)| Arc::ptr_eq(old, wanted)) {
                *wanted = new.clone();
                continue;
            }
            let old = wanted.clone();
            if let Some(selectors) = &mut Arc::make_mut(wanted).provision_on {
                selectors.push(others.clone());
            }
            narrowed.push((old, wanted.clone()));
        }
    }

    /// Adds to the reason for which the unit waits.
    pub(super) fn explain(&self, unit: &Name, message: &mut String) {
        let Some((_, Excluded { victims, refusal, nodes })) = self.0.get(unit) else { return };
        if !nodes.is_empty() {
            let _ = write!(message, "; a provisioner has just turned down {} node(s)", nodes.len());
        }
        if !victims.is_empty() {
            let _ = write!(message, "; {} pod(s) could not be preempted: {refusal}", victims.len());
        }
    }

    /// Returns the units that may try everything again.
    pub(super) fn expire(&mut self, now: Instant) -> impl Iterator<Item = Name> {
        self.0.extract_if(move |_, (until, _)| *until <= now).map(|(unit, _)| unit)
    }
}
