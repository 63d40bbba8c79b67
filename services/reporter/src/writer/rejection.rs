//! Finds out which plugin's value the API server rejects. Admission policies and CRD versions differ from cluster to
//! cluster, so only the server can say.

use serde_json::Value;
use ullage_k8s::RequestError;

use super::object::Object;
use crate::{
    desired,
    owner::Owner,
    store::{Contribution, ReportStore},
};

/// Half of etcd's limit, which a dry run does not check. Every cache reads these objects too.
const MAX_OBJECT_BYTES: usize = 768 << 10;
/// Annotations may take 256 KiB, and the ownership annotation repeats the keys of these fields.
const MAX_SHARED_BYTES: usize = 96 << 10;
const SHARED_FIELDS: [&str; 3] = ["Metadata.Annotations", "Metadata.Labels", "Spec.Taints"];

/// Refuses the largest contribution if they are too large together, and says whether it did. Left to the API
/// server, the refusal would fall on whichever plugin came last.
pub(super) fn refuse_oversized(store: &ReportStore, contributions: &[Contribution]) -> bool {
    let shared =
        contributions.iter().filter(|contribution| SHARED_FIELDS.contains(&contribution.id.field.label));
    refuse_largest(
        store,
        shared,
        MAX_SHARED_BYTES,
        "all plugins' labels, annotations and taints would pass 96 KiB",
    ) || refuse_largest(
        store,
        contributions.iter(),
        MAX_OBJECT_BYTES,
        "all plugins' fields would pass 768 KiB",
    )
}

fn refuse_largest<'a>(
    store: &ReportStore,
    among: impl Iterator<Item = &'a Contribution>,
    limit: usize,
    why: &str,
) -> bool {
    let sizes: Vec<_> = among.map(|contribution| (stored_len(&contribution.value), contribution)).collect();
    let is_excessive = sizes.iter().map(|(bytes, _)| bytes).sum::<usize>() > limit;
    if is_excessive && let Some((_, largest)) = sizes.iter().max_by_key(|(bytes, _)| bytes) {
        store.record_rejection(largest, &format!("together {why}, and this is the largest"));
    }
    is_excessive
}

/// Go writes these characters as escapes of six bytes.
fn stored_len(value: &Value) -> usize {
    let text = value.to_string();
    text.len() + 5 * text.matches(['<', '>', '&', '\u{2028}', '\u{2029}']).count()
}

/// Whether the error may be about the object's content, and not about the client or the timing.
///
/// RBAC and admission both answer 403 with the reason `Forbidden`, so only the message tells them apart.
pub(super) fn is_rejection(error: &RequestError) -> bool {
    match error {
        RequestError::Answered(status) if status.code == 403 => {
            !status.message.contains("is forbidden: User")
        }
        _ => matches!(error.code(), Some(400 | 413 | 422)),
    }
}

/// Starts from values that the server accepts, and adds each other value in a dry run. Refuses those that fail, and
/// returns whether there were any.
pub(super) async fn refuse_rejected(
    store: &ReportStore,
    object: &mut Object,
    contributions: &[Contribution],
    owner: &Owner,
) -> Result<bool, RequestError> {
    let mut dry_run = async |accepted: &[Option<Contribution>]| {
        let (merged, _) = desired::merge(&accepted.iter().flatten().cloned().collect::<Vec<_>>());
        match object.dry_run(&merged, owner).await {
            Err(error) if is_rejection(&error) => Ok(Some(error)),
            other => other.map(|()| None),
        }
    };
    let states = store.subscribe();
    let mut accepted: Vec<_> =
        contributions.iter().map(|contribution| states.borrow().last_good(contribution)).collect();
    // The server's rules may have changed since those were written.
    if dry_run(&accepted).await?.is_some() {
        accepted.fill(None);
        if dry_run(&accepted).await?.is_some() {
            return Ok(false);
        }
    }
    let mut has_refused = false;
    for (index, contribution) in contributions.iter().enumerate() {
        let before = accepted[index].replace(contribution.clone());
        if before != accepted[index]
            && let Some(error) = dry_run(&accepted).await?
        {
            store.record_rejection(contribution, &error.to_string());
            accepted[index] = before;
            has_refused = true;
        }
    }
    Ok(has_refused)
}
