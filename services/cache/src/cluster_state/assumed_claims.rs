//! The allocations that the leader has decided and not yet written, on top of those that are stored.

use std::sync::Arc;

use foldhash::HashMap;
use ullage_model::{Name, devices::AllocatedClaim};

/// By `NAMESPACE/NAME`.
#[derive(Default)]
pub(crate) struct AssumedClaims(HashMap<Name, Assumed>);

struct Assumed {
    /// Its users are the pods whose writes are under way.
    decided: Arc<AllocatedClaim>,
    stored: Option<Arc<AllocatedClaim>>,
    is_deleted: bool,
}

impl AssumedClaims {
    /// Returns the allocation that counts.
    pub(super) fn set_stored(
        &mut self,
        key: &str,
        stored: Option<Arc<AllocatedClaim>>,
    ) -> Option<Arc<AllocatedClaim>> {
        let Some(assumed) = self.0.get_mut(key) else { return stored };
        assumed.stored = stored;
        Some(assumed.merged())
    }

    /// Returns the allocation that counts.
    pub(super) fn set_decided(
        &mut self,
        key: &Name,
        decided: Option<Arc<AllocatedClaim>>,
        stored: Option<Arc<AllocatedClaim>>,
    ) -> Option<Arc<AllocatedClaim>> {
        let is_deleted = self.0.remove(key).is_some_and(|it| it.is_deleted);
        self.0.extend(decided.map(|decided| (key.clone(), Assumed { decided, stored: None, is_deleted })));
        self.set_stored(key, stored)
    }

    pub(super) fn note_deleted(&mut self, key: &str) {
        if let Some(assumed) = self.0.get_mut(key) {
            assumed.is_deleted = true;
        }
    }

    /// Whether the claim is assumed, and the watch has not shown it deleted since.
    pub(crate) fn may_exist(&self, key: &str) -> bool {
        self.0.get(key).is_some_and(|it| !it.is_deleted)
    }

    pub(crate) fn is_assumed_for(&self, key: &str, uid: &Name) -> bool {
        self.0.get(key).is_some_and(|it| it.decided.users.contains(uid))
    }

    /// Forgets all, and returns each claim's stored allocation in order of key.
    pub(super) fn clear(&mut self) -> Vec<(Name, Option<Arc<AllocatedClaim>>)> {
        let mut all = Vec::from_iter(self.0.drain().map(|(key, it)| (key, it.stored)));
        all.sort_unstable_by(|a, b| a.0.cmp(&b.0));
        all
    }
}

impl Assumed {
    /// If another allocation has been stored, the leader's write is going to fail.
    fn merged(&self) -> Arc<AllocatedClaim> {
        let Some(mut merged) = self.stored.clone() else { return self.decided.clone() };
        let more =
            Vec::from_iter(self.decided.users.iter().filter(|uid| !merged.users.contains(uid)).cloned());
        if !more.is_empty() {
            let users = &mut Arc::make_mut(&mut merged).users;
            users.retain(|uid| uid != ullage_model::devices::DEPARTED_USERS);
            users.extend(more);
        }
        merged
    }
}
