//! A pod's affinity, topology spread and host ports.

use serde::Deserialize;
use ullage_model::{
    AffinityKind, HostPort, LabelSelector, Labels, Name, PodSelector, PodTerm, Requirement, Spread,
};

use crate::raw::{RawLabelSelector, Selector, Term, fields};

fields! {
    pub(crate) struct Affinity {
        node_affinity: NodeAffinity,
        pod_affinity: PodAffinity,
        pod_anti_affinity: PodAffinity,
    }
    pub(crate) struct NodeAffinity {
        #[serde(rename = "requiredDuringSchedulingIgnoredDuringExecution")]
        required: Option<Selector>,
        #[serde(rename = "preferredDuringSchedulingIgnoredDuringExecution")]
        preferred: Vec<PreferredNodes>,
    }
    pub(crate) struct PreferredNodes {
        weight: i32,
        preference: Term,
    }
    pub(crate) struct PodAffinity {
        #[serde(rename = "requiredDuringSchedulingIgnoredDuringExecution")]
        required: Vec<RawTerm>,
        #[serde(rename = "preferredDuringSchedulingIgnoredDuringExecution")]
        preferred: Vec<PreferredPods>,
    }
    pub(crate) struct PreferredPods {
        weight: i32,
        pod_affinity_term: RawTerm,
    }
    pub(crate) struct RawTerm {
        label_selector: Option<RawLabelSelector>,
        namespaces: Vec<Name>,
        namespace_selector: Option<RawLabelSelector>,
        topology_key: Name,
    }
    pub(crate) struct RawSpread {
        max_skew: u32,
        topology_key: Name,
        when_unsatisfiable: Name,
        label_selector: Option<RawLabelSelector>,
        min_domains: Option<u32>,
        node_affinity_policy: Name,
        node_taints_policy: Name,
        match_label_keys: Vec<Name>,
    }
    pub(crate) struct Port {
        host_port: i32,
        #[serde(rename = "hostIP")]
        host_ip: Name,
        protocol: Name,
    }
}

impl Affinity {
    pub(super) fn is_cross_namespace(&self) -> bool {
        [&self.pod_affinity, &self.pod_anti_affinity].into_iter().any(|affinity| {
            let preferred = affinity.preferred.iter().map(|it| &it.pod_affinity_term);
            affinity.required.iter().chain(preferred).any(RawTerm::names_namespaces)
        })
    }

    pub(super) fn pod_terms(&self, namespace: &str) -> Vec<PodTerm> {
        let mut terms = Vec::new();
        for (affinity, kind, sign) in [
            (&self.pod_affinity, AffinityKind::Together, 1),
            (&self.pod_anti_affinity, AffinityKind::Apart, -1),
        ] {
            let required = affinity.required.iter().map(|term| (term, kind));
            let preferred = affinity
                .preferred
                .iter()
                .map(|it| (&it.pod_affinity_term, AffinityKind::Preferred(it.weight.saturating_mul(sign))));
            terms.extend(required.chain(preferred).map(|(term, kind)| term.model(namespace, kind)));
        }
        terms
    }
}

impl RawTerm {
    fn names_namespaces(&self) -> bool {
        !self.namespaces.is_empty() || self.namespace_selector.is_some()
    }

    /// The API server has already put `matchLabelKeys` and `mismatchLabelKeys` into the selector.
    fn model(&self, namespace: &str, kind: AffinityKind) -> PodTerm {
        let pods = PodSelector {
            labels: self.label_selector.as_ref().map(RawLabelSelector::model),
            namespaces: if self.names_namespaces() {
                self.namespaces.clone()
            } else {
                vec![namespace.into()]
            },
            namespace_selector: self.namespace_selector.as_ref().map(RawLabelSelector::model),
        };
        PodTerm { pods, topology_key: self.topology_key.clone(), bond: kind }
    }
}

impl RawSpread {
    /// Before Kubernetes 1.34, `matchLabelKeys` is left to the scheduler.
    pub(super) fn model(&self, namespace: &str, labels: &Labels) -> Spread {
        let own = self.match_label_keys.iter().filter_map(|key| Some((key, labels.get(key)?)));
        let own = own.map(|(key, value)| Requirement::one_of(key.clone(), [value.clone()]));
        let selector = self
            .label_selector
            .as_ref()
            .map(|it| LabelSelector(it.model().0.into_iter().chain(own).collect()));
        Spread {
            pods: PodSelector {
                labels: selector,
                namespaces: vec![namespace.into()],
                namespace_selector: None,
            },
            topology_key: self.topology_key.clone(),
            max_skew: self.max_skew,
            min_domains: self.min_domains.unwrap_or(1),
            is_required: self.when_unsatisfiable != "ScheduleAnyway",
            honours_affinity: self.node_affinity_policy != "Ignore",
            honours_taints: self.node_taints_policy == "Honor",
        }
    }
}

impl Port {
    pub(super) fn model(&self) -> Option<HostPort> {
        Some(HostPort {
            ip: if self.host_ip == "0.0.0.0" { Name::default() } else { self.host_ip.clone() },
            protocol: if self.protocol.is_empty() { "TCP".into() } else { self.protocol.clone() },
            port: u32::try_from(self.host_port).ok().filter(|&port| port > 0)?,
        })
    }
}
