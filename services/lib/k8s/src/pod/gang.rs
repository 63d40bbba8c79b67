//! The annotations that make pods a gang.

use ullage_mesh::clip;
use ullage_model::Name;

use super::Raw;
use crate::annotations::{GROUP, MIN_MEMBER, REQUIRED_TOPOLOGY};

const MAX_NAME_BYTES: usize = 253;
const MAX_TOPOLOGY_KEYS: usize = 8;
/// A prefix of 253 bytes, a slash and a name of 63.
const MAX_LABEL_KEY_BYTES: usize = 317;

/// What a pod says about its group.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GangTerms {
    /// How many members must be placed together. At least 1.
    pub min_member: u32,
    /// Node label keys whose values all members must share.
    pub required_topology: Vec<Name>,
}

pub(super) fn name(pod: &Raw) -> Result<Option<Name>, String> {
    match pod.annotation(GROUP).map(str::trim) {
        Some(name) if name.is_empty() || name.len() > MAX_NAME_BYTES => {
            Err(format!("{GROUP} must be a name of 1 to {MAX_NAME_BYTES} bytes"))
        }
        name => Ok(name.map(Name::from)),
    }
}

/// A pod that seems meant for a gang is never taken for a lone one.
pub(super) fn terms(pod: &Raw) -> Result<Option<GangTerms>, String> {
    let keys = [GROUP, MIN_MEMBER, REQUIRED_TOPOLOGY];
    if let Some(key) = keys.iter().find(|key| pod.label(key).is_some() && pod.annotation(key).is_none()) {
        return Err(format!("{key} is a label here, and must be an annotation"));
    }
    let letters = |key: &str| key.to_ascii_lowercase().replace(['-', '_'], "");
    let is_odd = |key: &&String| {
        key.starts_with("ullage.dev/") && key.contains(|c: char| c == '_' || c.is_uppercase())
    };
    for given in pod.metadata.annotations.iter().flat_map(|all| all.keys()).filter(is_odd) {
        if let Some(key) = keys.iter().find(|key| letters(key) == letters(given)) {
            return Err(format!("{given} must be spelled {key}"));
        }
    }
    if name(pod)?.is_none() {
        let stray = keys.iter().find(|key| pod.annotation(key).is_some());
        return stray.map_or(Ok(None), |key| Err(format!("{key} needs the annotation {GROUP}")));
    }
    let text =
        pod.annotation(MIN_MEMBER).ok_or_else(|| format!("{GROUP} needs the annotation {MIN_MEMBER}"))?;
    let min_member = (text.trim().parse().ok().filter(|&count| count > 0))
        .ok_or_else(|| clip(&format!("{MIN_MEMBER} must be a whole number above 0, not {text:?}")))?;
    let required_topology = topology_keys(pod.annotation(REQUIRED_TOPOLOGY).unwrap_or_default())?;
    Ok(Some(GangTerms { min_member, required_topology }))
}

fn topology_keys(text: &str) -> Result<Vec<Name>, String> {
    let keys = || text.split(',').map(str::trim).filter(|key| !key.is_empty());
    let is_label_key = |key: &str| {
        key.len() <= MAX_LABEL_KEY_BYTES
            && key.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_./".contains(&b))
    };
    if keys().count() > MAX_TOPOLOGY_KEYS || !keys().all(is_label_key) {
        let expected = format!("at most {MAX_TOPOLOGY_KEYS} node label keys, separated by commas");
        return Err(clip(&format!("{REQUIRED_TOPOLOGY} must be {expected}, not {text:?}")));
    }
    Ok(keys().map(Name::from).collect())
}
