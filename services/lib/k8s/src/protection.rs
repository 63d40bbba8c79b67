//! The labels and annotations with which other projects protect a pod from preemption.
//!
//! Text that cannot be parsed means what it does to the project that defines the key.

#[cfg(test)]
mod tests;

use jiff::SignedDuration;
use ullage_model::SYSTEM_CLUSTER_CRITICAL;

use crate::Object;

const VOLCANO_PREEMPTABLE: &str = "volcano.sh/preemptable";
const VOLCANO_COOLDOWN: &str = "volcano.sh/cooldown-time";
const KOORDINATOR_DISABLE: &str = "scheduling.koordinator.sh/disable-preemptible";
const KOORDINATOR_PREEMPTIBLE: &str = "quota.scheduling.koordinator.sh/preemptible";
const KOORDINATOR_POLICY: &str = "scheduling.koordinator.sh/preemption-policy";
const GODEL_PREEMPTIBLE: &str = "godel.bytedance.com/can-be-preempted";
const GODEL_DURATION: &str = "godel.bytedance.com/protection-duration-from-preemption";
const KAI_LABEL: &str = "kai.scheduler/preemptibility";
const KAI_FIELD: &str = "the PodGroup's spec.preemptibility";
/// The lowest priority that KAI does not preempt, unless told otherwise.
const KAI_NON_PREEMPTIBLE_PRIORITY: i32 = 100;
/// The annotations for the minimum priority and for the seconds. scheduler-plugins has renamed its API group.
const TOLERATIONS: [[&str; 2]; 2] = [
    [
        "preemption-toleration.scheduling.x-k8s.io/minimum-preemptable-priority",
        "preemption-toleration.scheduling.x-k8s.io/toleration-seconds",
    ],
    [
        "preemption-toleration.scheduling.sigs.k8s.io/minimum-preemptable-priority",
        "preemption-toleration.scheduling.sigs.k8s.io/toleration-seconds",
    ],
];

/// What one label, annotation or field says about preempting a pod.
///
/// A pod's own protection replaces one with the same key on its PodGroup or PriorityClass.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Protection {
    /// The key, as users are shown it.
    pub key: &'static str,
    /// No unit below this priority may preempt the pod. `i32::MIN` if the key allows preemption.
    pub below: i32,
    /// For how long after its bind the pod is protected. `None` is for ever.
    pub seconds: Option<i64>,
    /// Only the minimum of the pod's gang is protected, and not its surplus.
    pub is_for_minimum: bool,
}

impl Protection {
    /// Any tenant can set these keys, so they do not stop the pods that a cluster cannot run without.
    fn new(key: &'static str, is_protected: bool) -> Self {
        let below = if is_protected { SYSTEM_CLUSTER_CRITICAL } else { i32::MIN };
        Self { key, below, seconds: None, is_for_minimum: false }
    }

    fn lasting(key: &'static str, seconds: i64) -> Self {
        Self { seconds: Some(seconds), ..Self::new(key, seconds > 0) }
    }
}

/// Whether a workload of KAI's may be preempted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Preemptibility {
    /// `preemptible`.
    Preemptible,
    /// `non-preemptible`.
    NonPreemptible,
    /// `semi-preemptible`: only the members past the minimum.
    SemiPreemptible,
    /// KAI's default: only a workload whose priority is below 100.
    ByPriority,
}

impl Preemptibility {
    /// Reads KAI's field or label. Any other text, or none, gives KAI's default.
    pub fn parse(text: &str) -> Self {
        match text {
            "preemptible" => Self::Preemptible,
            "non-preemptible" => Self::NonPreemptible,
            "semi-preemptible" => Self::SemiPreemptible,
            _ => Self::ByPriority,
        }
    }

    /// What this means on a PodGroup of `priority`.
    pub fn protection(self, priority: i32) -> Protection {
        match self {
            // It has the label's key, so that a pod's label replaces it.
            Self::ByPriority => Protection::new(KAI_LABEL, priority >= KAI_NON_PREEMPTIBLE_PRIORITY),
            _ => self.under(KAI_FIELD),
        }
    }

    fn under(self, key: &'static str) -> Protection {
        Protection {
            is_for_minimum: self == Self::SemiPreemptible,
            ..Protection::new(key, self != Self::Preemptible)
        }
    }
}

pub(crate) fn of_pod<Spec, Status>(pod: &Object<Spec, Status>) -> Vec<Protection> {
    let mut all = Vec::from_iter(volcano_preemptable(pod));
    if let Some(text) = pod.label(VOLCANO_COOLDOWN).or_else(|| pod.annotation(VOLCANO_COOLDOWN))
        && let Ok(time) = text.parse::<SignedDuration>()
    {
        all.push(Protection::lasting(VOLCANO_COOLDOWN, time.as_secs()));
    }
    for (key, value) in [(KOORDINATOR_DISABLE, "true"), (KOORDINATOR_PREEMPTIBLE, "false")] {
        if pod.label(key) == Some(value) {
            all.push(Protection::new(key, true));
        }
    }
    if let Some(kai) = pod.label(KAI_LABEL).map(Preemptibility::parse)
        && kai != Preemptibility::ByPriority
    {
        all.push(kai.under(KAI_LABEL));
    }
    add_godel(pod, &mut all);
    all
}

/// Operators copy a job's annotations to its PodGroup, in any dialect.
pub(crate) fn of_group<Spec, Status>(group: &Object<Spec, Status>) -> Vec<Protection> {
    Vec::from_iter(volcano_preemptable(group))
}

pub(crate) fn of_class<Spec, Status>(class: &Object<Spec, Status>) -> Vec<Protection> {
    let mut all = Vec::new();
    add_godel(class, &mut all);
    // Without the priority, every unit that outranks the class may preempt it. Without the seconds, it may at once.
    for [priority_key, key] in TOLERATIONS {
        if let Some(Ok(below)) = class.annotation(priority_key).map(str::parse)
            && let Some(Ok(seconds)) = class.annotation(key).map(str::parse::<i64>)
            && seconds != 0
        {
            let seconds = (seconds > 0).then_some(seconds);
            all.push(Protection { key, below, seconds, is_for_minimum: false });
        }
    }
    all
}

/// Whether the pod has Koordinator's form of `preemptionPolicy: Never`.
pub(crate) fn never_preempts<Spec, Status>(pod: &Object<Spec, Status>) -> bool {
    pod.label(KOORDINATOR_POLICY) == Some("Never")
}

fn volcano_preemptable<Spec, Status>(object: &Object<Spec, Status>) -> Option<Protection> {
    let text = object.annotation(VOLCANO_PREEMPTABLE).or_else(|| object.label(VOLCANO_PREEMPTABLE))?;
    let is_preemptable = matches!(text, "1" | "t" | "T" | "true" | "TRUE" | "True");
    Some(Protection::new(VOLCANO_PREEMPTABLE, !is_preemptable))
}

fn add_godel<Spec, Status>(object: &Object<Spec, Status>, all: &mut Vec<Protection>) {
    if let Some(text) = object.annotation(GODEL_PREEMPTIBLE).filter(|text| !text.is_empty()) {
        all.push(Protection::new(GODEL_PREEMPTIBLE, text != "true"));
    }
    if let Some(Ok(seconds)) = object.annotation(GODEL_DURATION).map(str::parse) {
        all.push(Protection::lasting(GODEL_DURATION, seconds));
    }
}
