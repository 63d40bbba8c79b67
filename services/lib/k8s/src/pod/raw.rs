//! The fields read from a Pod's JSON, and the template that they make.

use std::collections::BTreeMap;

use serde::{Deserialize, de::IgnoredAny};
use ullage_model::{
    InitContainer, Labels, Name, NodeSelector, NodeSelectorTerm, Operator, PodRequests, Requirement,
    Resources, Template, Toleration,
};

use super::{Phase, QosClass};
use crate::{node::taint_effect, object::ResourceList};

/// Declares structs that read Kubernetes' field names, all of them optional.
macro_rules! fields {
    ($($vis:vis struct $name:ident { $($(#[$meta:meta])* $field:ident: $type:ty,)* })*) => {$(
        #[derive(Clone, Debug, Default, Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        $vis struct $name { $($(#[$meta])* pub(super) $field: $type,)* }
    )*};
}

fields! {
    pub struct Spec {
        node_name: Name,
        scheduler_name: Name,
        priority: i32,
        restart_policy: Name,
        containers: Vec<Container>,
        init_containers: Vec<Container>,
        resources: Requirements,
        overhead: ResourceList,
        node_selector: Labels,
        affinity: Affinity,
        tolerations: Vec<RawToleration>,
        topology_spread_constraints: Vec<Spread>,
        volumes: Vec<BTreeMap<Name, IgnoredAny>>,
        scheduling_gates: Vec<IgnoredAny>,
        resource_claims: Vec<IgnoredAny>,
        workload_ref: Option<IgnoredAny>,
        scheduling_group: Option<IgnoredAny>,
    }
    pub(super) struct Container {
        name: Name,
        resources: Requirements,
        restart_policy: Name,
        ports: Vec<Port>,
    }
    pub(super) struct Requirements {
        requests: ResourceList,
    }
    pub(super) struct Port {
        host_port: i32,
    }
    pub(super) struct Affinity {
        node_affinity: NodeAffinity,
        pod_affinity: PodAffinity,
        pod_anti_affinity: PodAffinity,
    }
    pub(super) struct NodeAffinity {
        #[serde(rename = "requiredDuringSchedulingIgnoredDuringExecution")]
        required: Option<Selector>,
    }
    pub(super) struct PodAffinity {
        #[serde(rename = "requiredDuringSchedulingIgnoredDuringExecution")]
        required: Vec<IgnoredAny>,
    }
    pub(crate) struct Selector {
        node_selector_terms: Option<Vec<Term>>,
    }
    pub(super) struct Term {
        match_expressions: Vec<Expression>,
        match_fields: Vec<Expression>,
    }
    pub(super) struct Expression {
        key: Name,
        operator: Name,
        values: Vec<Name>,
    }
    pub(super) struct RawToleration {
        key: Name,
        operator: Name,
        value: Name,
        effect: Name,
    }
    pub(super) struct Spread {
        when_unsatisfiable: Name,
    }

    pub struct Status {
        phase: Phase,
        reason: Name,
        message: Name,
        qos_class: QosClass,
        conditions: Vec<RawCondition>,
        container_statuses: Vec<ContainerStatus>,
        init_container_statuses: Vec<ContainerStatus>,
    }
    pub(super) struct RawCondition {
        r#type: Name,
        status: Name,
        reason: Name,
        message: Name,
    }
    pub(super) struct ContainerStatus {
        name: Name,
        resources: Option<Requirements>,
        allocated_resources: ResourceList,
    }
}

impl Spec {
    pub(super) fn template(&self, status: &Status) -> Template {
        let init = |container: &Container| {
            let sidecar = container.restart_policy == "Always";
            let requests =
                if sidecar { status.requests_of(container) } else { container.resources.requests.amounts() };
            InitContainer { requests, sidecar }
        };
        let requests = PodRequests {
            init_containers: self.init_containers.iter().map(init).collect(),
            containers: self.containers.iter().map(|container| status.requests_of(container)).collect(),
            pod_level: self.resources.requests.amounts(),
            overhead: self.overhead.amounts(),
        };
        Template {
            requests: requests.total(),
            node_selector: self.node_selector.clone(),
            node_affinity: self.affinity.node_affinity.required.as_ref().map(Selector::model),
            tolerations: self.tolerations.iter().filter_map(RawToleration::model).collect(),
        }
    }
}

impl Status {
    /// The kubelet has a reason for each admission rule, and one way to begin the message.
    pub(super) fn is_rejection(&self) -> bool {
        const REASONS: [&str; 4] =
            ["OutOf", "TopologyAffinityError", "UnexpectedAdmissionError", "SMTAlignmentError"];
        self.phase == Phase::Failed
            && (self.message.starts_with("Pod was rejected")
                || REASONS.iter().any(|reason| self.reason.starts_with(reason)))
    }

    /// During a resize in place a container takes the larger of what it has and what it asks for, unless the
    /// kubelet has said that it will never get that.
    fn requests_of(&self, container: &Container) -> Resources {
        let asked = container.resources.requests.amounts();
        let mut statuses = self.container_statuses.iter().chain(&self.init_container_statuses);
        let Some(ContainerStatus { resources: Some(actual), allocated_resources, .. }) =
            statuses.find(|status| status.name == container.name)
        else {
            return asked;
        };
        let has = actual.requests.amounts().max(&allocated_resources.amounts());
        let infeasible =
            self.conditions.iter().any(|c| c.r#type == "PodResizePending" && c.reason == "Infeasible");
        // Only what the status lists can be resized. Any other request stands.
        if infeasible { has.or(&asked) } else { has.max(&asked) }
    }
}

impl Selector {
    pub(crate) fn model(&self) -> NodeSelector {
        let all = |expressions: &[Expression]| expressions.iter().map(Expression::model).collect();
        let term = |term: &Term| NodeSelectorTerm {
            labels: all(&term.match_expressions),
            fields: all(&term.match_fields),
        };
        NodeSelector { terms: self.node_selector_terms.iter().flatten().map(term).collect() }
    }
}

impl Expression {
    fn model(&self) -> Requirement {
        let operator = match self.operator.as_str() {
            "In" => Operator::In,
            "NotIn" => Operator::NotIn,
            "Exists" => Operator::Exists,
            "DoesNotExist" => Operator::DoesNotExist,
            "Gt" => Operator::Gt,
            "Lt" => Operator::Lt,
            _ => Operator::Unknown,
        };
        Requirement { key: self.key.clone(), operator, values: self.values.clone() }
    }
}

impl RawToleration {
    /// One with an operator from a newer Kubernetes tolerates nothing.
    fn model(&self) -> Option<Toleration> {
        let value = match self.operator.as_str() {
            "" | "Equal" => Some(self.value.clone()),
            "Exists" => None,
            _ => return None,
        };
        let effect = (!self.effect.is_empty()).then(|| taint_effect(&self.effect));
        Some(Toleration { key: self.key.clone(), value, effect })
    }
}
