//! The labels and annotations that make a pod part of a gang, in every dialect.

use std::collections::BTreeSet;

use ullage_mesh::clip;
use ullage_model::Name;

use super::Raw;
use crate::{
    annotations::{GROUP, HEAD, MIN_MEMBER, PREFERRED_TOPOLOGY, REQUIRED_TOPOLOGY},
    group::{
        Dialect,
        shared_annotations::{self, KOORDINATOR_GROUPS},
    },
};

const MAX_NAME_BYTES: usize = 253;
const MAX_PEERS: usize = 16;

/// It names a PodGroup, unless the pod gives Koordinator a minimum.
const OLD_LABEL: &str = "pod-group.scheduling.sigs.k8s.io";
/// Each key that names a gang, and the PodGroup that it needs. Other projects' are read as labels or annotations.
const GROUP_KEYS: [(&str, Option<Dialect>); 8] = [
    ("godel.bytedance.com/pod-group-name", Some(Dialect::Godel)),
    ("scheduling.x-k8s.io/pod-group", Some(Dialect::Coscheduling)),
    ("scheduling.k8s.io/group-name", Some(Dialect::Volcano)),
    ("scheduling.volcano.sh/group-name", Some(Dialect::Volcano)),
    (GROUP, None),
    (OLD_LABEL, None),
    ("pod-group.scheduling.sigs.k8s.io/name", None),
    ("gang.scheduling.koordinator.sh/name", None),
];
const MINIMUMS: [&str; 4] = [
    MIN_MEMBER,
    "pod-group.scheduling.sigs.k8s.io/min-available",
    KOORDINATOR_MINIMUM,
    "scheduling.volcano.sh/group-min-member",
];
const KOORDINATOR_MINIMUM: &str = "gang.scheduling.koordinator.sh/min-available";
const VOLCANO_TASK: &str = "volcano.sh/task-spec";

/// What a pod says about its group.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct GangTerms {
    /// The kind of PodGroup that has the rest of the terms. Without one, the pod gives a minimum.
    pub dialect: Option<Dialect>,
    /// How many members must be placed together, or with `peers` how many of its role. Zero if it does not say.
    pub min_member: u32,
    /// Its Volcano task, or which of the `peers` it belongs to.
    pub role: Name,
    /// Koordinator gangs that start together, and so are one group here. Empty for a gang on its own.
    pub peers: Vec<Name>,
    /// Node label keys whose values all members must share.
    pub required_topology: Vec<Name>,
    /// Node label keys, coarse first, whose values they should share.
    pub preferred_topology: Vec<Name>,
}

struct GroupRef<'a> {
    key: &'static str,
    dialect: Option<Dialect>,
    name: &'a str,
}

fn annotation_or_label<'a>(pod: &'a Raw, key: &str) -> Option<&'a str> {
    pod.annotation(key).or_else(|| pod.label(key)).map(str::trim)
}

/// By our own annotation, or by the labels of Spark, KubeRay, Kubeflow and Volcano.
pub(super) fn is_head(pod: &Raw) -> bool {
    const ROLES: [&str; 5] = [
        "spark-role",
        "ray.io/node-type",
        "training.kubeflow.org/job-role",
        "training.kubeflow.org/replica-type",
        VOLCANO_TASK,
    ];
    const HEADS: [&str; 5] = ["driver", "head", "master", "launcher", "chief"];
    let by_role =
        || ROLES.iter().filter_map(|key| annotation_or_label(pod, key)).any(|role| HEADS.contains(&role));
    annotation_or_label(pod, HEAD).map_or_else(by_role, |text| text == "true")
}

/// Other projects take an empty name for none.
fn group_refs(pod: &Raw) -> impl Iterator<Item = GroupRef<'_>> {
    let values = |(key, dialect)| {
        let names = [pod.annotation(key), pod.label(key)].into_iter().flatten().map(str::trim);
        names.filter(move |name| key == GROUP || !name.is_empty()).map(move |name| GroupRef {
            key,
            dialect,
            name,
        })
    };
    GROUP_KEYS.into_iter().flat_map(values)
}

/// The group that the pod is in, even if the rest of its terms are wrong.
pub(super) fn name(pod: &Raw) -> Option<Name> {
    let name = group_refs(pod).next()?.name;
    (1..=MAX_NAME_BYTES).contains(&name.len()).then(|| match peers(pod, name) {
        Ok(peers) if !peers.is_empty() => peers.join("+").into(),
        _ => name.into(),
    })
}

/// A pod that seems meant for a gang is never taken for a lone one.
pub(super) fn terms(pod: &Raw) -> Result<Option<GangTerms>, String> {
    let [required_topology, preferred_topology] = shared_annotations::topology(pod)?;
    let Some(first) = group_refs(pod).next() else {
        let mut keys = MINIMUMS.iter().chain(&[REQUIRED_TOPOLOGY, PREFERRED_TOPOLOGY, KOORDINATOR_GROUPS]);
        let orphan = keys.find(|key| annotation_or_label(pod, key).is_some());
        return orphan.map_or(Ok(None), |key| {
            Err(format!("{key} needs the annotation {GROUP}, or another group name"))
        });
    };
    if !(1..=MAX_NAME_BYTES).contains(&first.name.len()) {
        return Err(format!("{} must be a name of 1 to {MAX_NAME_BYTES} bytes", first.key));
    }
    if let Some(other) = group_refs(pod).find(|reference| reference.name != first.name) {
        let (a, b) = (first.key, other.key);
        return Err(clip(&format!(
            "it is in two groups: {a} says {:?} and {b} says {:?}",
            first.name, other.name
        )));
    }
    let min_member = minimum(pod)?;
    // A manifest that is written for several schedulers follows the one that it is sent to.
    let dialects = || group_refs(pod).filter_map(|reference| reference.dialect);
    let dialect = (dialects().find(|dialect| pod.spec.scheduler_name == dialect.scheduler_name()))
        .or_else(|| dialects().next())
        .or((min_member == 0 && annotation_or_label(pod, OLD_LABEL).is_some())
            .then_some(Dialect::Coscheduling));
    let peers = peers(pod, first.name)?;
    if min_member == 0 && (dialect.is_none() || !peers.is_empty()) {
        let minimum = if first.key == GROUP { MIN_MEMBER } else { KOORDINATOR_MINIMUM };
        return Err(format!("{} needs the annotation {minimum}", first.key));
    }
    let role = if peers.is_empty() {
        annotation_or_label(pod, VOLCANO_TASK).unwrap_or_default()
    } else {
        first.name
    };
    let dialect = dialect.filter(|_| peers.is_empty());
    Ok(Some(GangTerms {
        dialect,
        min_member,
        role: role.into(),
        peers,
        required_topology,
        preferred_topology,
    }))
}

fn minimum(pod: &Raw) -> Result<u32, String> {
    let mut found = None;
    for (key, text) in MINIMUMS.into_iter().filter_map(|key| Some((key, annotation_or_label(pod, key)?))) {
        let count = (text.parse().ok().filter(|&count| count > 0))
            .ok_or_else(|| clip(&format!("{key} must be a whole number above 0, not {text:?}")))?;
        match *found.get_or_insert((key, count)) {
            (first, other) if other != count => return Err(format!("{first} and {key} differ")),
            _ => {}
        }
    }
    Ok(found.map_or(0, |(_, count)| count))
}

/// The names of the gangs that start together with the one called `own`, in order. Empty if it is alone.
fn peers(pod: &Raw, own: &str) -> Result<Vec<Name>, String> {
    let Some(text) = pod.annotation(KOORDINATOR_GROUPS).filter(|text| !text.trim().is_empty()) else {
        return Ok(Vec::new());
    };
    let prefix = format!("{}/", pod.metadata.namespace.as_deref().unwrap_or_default());
    let names =
        serde_json::from_str::<Vec<String>>(text).ok().filter(|ids| ids.len() <= MAX_PEERS).and_then(|ids| {
            let name = |id: &String| {
                id.strip_prefix(&prefix).filter(|name| name.len() <= MAX_NAME_BYTES).map(Name::from)
            };
            ids.iter().map(name).chain([Some(own.into())]).collect::<Option<BTreeSet<_>>>()
        });
    let names = names.ok_or_else(|| {
        format!("{KOORDINATOR_GROUPS} must be a JSON list of at most {MAX_PEERS} \"{prefix}NAME\", all in the pod's own namespace")
    })?;
    Ok(if names.len() > 1 { names.into_iter().collect() } else { Vec::new() })
}
