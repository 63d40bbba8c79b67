//! Replaces some of a bound pod's derived labels.

use std::sync::Arc;

use ullage_model::{Labels, Name, Occupant, PodInfo, Shared};

/// The occupant with `wanted` as its only labels of these `keys`. `None` if it has just those already.
pub(super) fn with_labels(occupant: &Occupant, keys: &[&str], wanted: Vec<(&str, Name)>) -> Option<Occupant> {
    let info = occupant.pod_info()?;
    let is_ours = |key: &Name| keys.contains(&key.as_str());
    if info.labels.iter().filter(|(key, _)| is_ours(key)).count() == wanted.len()
        && wanted.iter().all(|(key, value)| info.labels.get(key) == Some(value))
    {
        return None;
    }
    let others = info.labels.iter().filter(|(key, _)| !is_ours(key));
    let mut labels = Labels::from_iter(others.map(|(key, value)| (key.clone(), value.clone())));
    labels.extend(wanted.into_iter().map(|(key, value)| (key.into(), value)));
    let info = PodInfo { labels: Arc::new(labels).shared(), ..info.clone() };
    Some(Occupant { pod: Some(info.into()), ..occupant.clone() })
}
