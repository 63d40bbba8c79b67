//! The gang annotations that pods and PodGroups share.

use ullage_mesh::clip;
use ullage_model::Name;

use crate::{
    Object,
    annotations::{
        CHARGED_QUEUE, COMMIT, COMMIT_MINIMUM, COMMIT_NEXT, GROUP, MIN_MEMBER, NUMA, ON_BROKEN,
        PREFERRED_TOPOLOGY, REQUIRED_TOPOLOGY, TERM, TRACEPARENT,
    },
    object::is_label_key,
};

pub(crate) const KOORDINATOR_GROUPS: &str = "gang.scheduling.koordinator.sh/groups";
/// An annotation within this edit distance of one of ours is taken for a misspelling.
const MAX_TYPOS: usize = 2;
/// Every bound pod has some of these. Measuring their edit distance would cost more than decoding the pod.
const WRITTEN_BY_CACHE: [&str; 7] =
    [CHARGED_QUEUE, TERM, COMMIT, COMMIT_NEXT, COMMIT_MINIMUM, NUMA, TRACEPARENT];
const MAX_TOPOLOGY_KEYS: usize = 8;

/// The required and the preferred topology keys. A misspelling of any of our annotations is an error, because it
/// would otherwise be a constraint that is silently ignored.
pub(crate) fn topology<Spec, Status>(object: &Object<Spec, Status>) -> Result<[Vec<Name>; 2], String> {
    let keys = [GROUP, MIN_MEMBER, REQUIRED_TOPOLOGY, PREFERRED_TOPOLOGY, ON_BROKEN];
    if let Some(key) = keys.iter().find(|key| object.label(key).is_some() && object.annotation(key).is_none())
    {
        return Err(format!("{key} is a label here, and must be an annotation"));
    }
    let letters = |key: &str| key.to_ascii_lowercase().replace(['-', '_'], "");
    let is_unknown = |key: &&String| {
        key.starts_with("ullage.dev/") && !keys.iter().chain(&WRITTEN_BY_CACHE).any(|known| known == key)
    };
    for given in object.metadata.annotations.iter().flat_map(|all| all.keys()).filter(is_unknown) {
        if let Some(key) =
            keys.iter().find(|key| strsim::osa_distance(&letters(key), &letters(given)) <= MAX_TYPOS)
        {
            return Err(format!("{given} must be spelled {key}"));
        }
    }
    let read = |key| {
        let text = object.annotation(key).unwrap_or_default();
        label_keys(text.split(','))
            .map_err(|why| clip(&format!("{key}: {why} (expected keys separated by commas)")))
    };
    Ok([read(REQUIRED_TOPOLOGY)?, read(PREFERRED_TOPOLOGY)?])
}

/// Whether the gang is to be evicted whole if a member cannot be replaced.
pub(crate) fn evicts_if_broken<Spec, Status>(object: &Object<Spec, Status>) -> Result<bool, String> {
    match object.annotation(ON_BROKEN).map(str::trim) {
        None => Ok(false),
        Some(text) if text.eq_ignore_ascii_case("wait") => Ok(false),
        Some(text) if text.eq_ignore_ascii_case("evict") => Ok(true),
        Some(text) => Err(clip(&format!("{ON_BROKEN} must be evict or wait, not {text:?}"))),
    }
}

/// Validates node label keys, and skips empty ones.
pub(super) fn label_keys<'a>(keys: impl Iterator<Item = &'a str>) -> Result<Vec<Name>, String> {
    let keys: Vec<_> =
        keys.map(str::trim).filter(|key| !key.is_empty()).take(MAX_TOPOLOGY_KEYS + 1).collect();
    if keys.len() > MAX_TOPOLOGY_KEYS {
        return Err(format!("there are more than {MAX_TOPOLOGY_KEYS} node label keys"));
    }
    if let Some(key) = keys.iter().find(|key| !is_label_key(key)) {
        return Err(format!("{key:?} is not a node label key"));
    }
    Ok(keys.into_iter().map(Name::from).collect())
}
