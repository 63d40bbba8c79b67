//! What a node really uses, as its report's properties give it.

use crate::{
    Details, Quantity, Resources,
    resources::{CPU, MEMORY, PODS},
};

const USED: [(&str, &str); 2] = [("ullage.dev/cpu-usage", CPU), ("ullage.dev/memory-usage", MEMORY)];
const MEASURED: [(&str, &str); 3] = [
    ("ullage.dev/measured-cpu-requests", CPU),
    ("ullage.dev/measured-memory-requests", MEMORY),
    ("ullage.dev/measured-pods", PODS),
];
/// What kube-scheduler's scores take a pod without requests to use.
const LEAST_MILLICPU: i64 = 100;
const LEAST_MEMORY: i64 = 200 << 20;

/// A node's use of CPU and memory, with the requests of the pods that were measured.
///
/// Whatever is requested beyond those belongs to pods that came later, so no clocks need to agree.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct NodeLoad {
    /// What the system and the measured pods use, without reclaimed pods.
    pub used: Resources,
    /// What the measured pods request, and how many they are, without reclaimed pods.
    pub measured: Resources,
}

impl NodeLoad {
    /// The load with these fields.
    pub fn new(used: Resources, measured: Resources) -> Self {
        Self { used, measured }
    }

    /// The load in a report, if it has one.
    pub fn of(details: &Details) -> Option<Self> {
        let amount = |&(name, resource): &(&str, &'static str)| {
            let text = details.properties.iter().find(|it| it.name == name)?.quantity.as_ref()?;
            Some((resource, text.parse::<Quantity>().ok()?.amount_of(resource).ok()?))
        };
        let used: Resources = USED.iter().filter_map(amount).collect();
        (!used.is_empty()).then(|| Self { used, measured: MEASURED.iter().filter_map(amount).collect() })
    }

    /// The details without their load.
    pub fn remove_from(details: &Details) -> Details {
        let mut details = details.clone();
        details.properties.retain(|it| USED.iter().chain(&MEASURED).all(|(name, _)| it.name != *name));
        details
    }

    /// The name and quantity of each property that reports this load.
    pub fn properties(&self) -> impl Iterator<Item = (&'static str, String)> {
        let all = USED.map(|it| (it, &self.used)).into_iter().chain(MEASURED.map(|it| (it, &self.measured)));
        all.map(|((name, resource), amounts)| {
            (name, Resources::quantity(resource, amounts.get(resource).unwrap_or(0)))
        })
    }

    /// The expected use of CPU or memory, now that there are so many `pods` and they have `requested` so much of it.
    /// Neither counts reclaimed pods.
    pub fn estimate(&self, resource: &str, requested: i64, pods: i64) -> i64 {
        let added = |name, now: i64| now.saturating_sub(self.measured.get(name).unwrap_or(0)).max(0);
        let least =
            added(PODS, pods).saturating_mul(if resource == CPU { LEAST_MILLICPU } else { LEAST_MEMORY });
        self.used.get(resource).unwrap_or(0).saturating_add(added(resource, requested).max(least))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Property;

    #[test]
    fn later_pods_count_for_their_requests_and_one_that_left_frees_nothing() {
        let load = NodeLoad::new(
            [(CPU, 1500), (MEMORY, 1 << 30)].into(),
            [(CPU, 4000), (MEMORY, 0), (PODS, 3)].into(),
        );
        let property = |(name, text): (&str, String)| Property {
            name: name.into(),
            values: vec![],
            quantity: Some(text.into()),
        };
        let details = Details { properties: load.properties().map(property).collect(), ..Details::default() };
        assert_eq!(NodeLoad::of(&details).as_ref(), Some(&load));
        assert_eq!(NodeLoad::of(&NodeLoad::remove_from(&details)), None);
        for (requested, pods, want) in [(4000, 3, 1500), (6000, 4, 3500), (4000, 5, 1700), (1000, 1, 1500)] {
            assert_eq!(load.estimate(CPU, requested, pods), want);
        }
    }
}
