//! A copy of a cache's state, with the owner's own unconfirmed placements on top.

use foldhash::HashMap;
use tonic::{Status, Streaming};
use ullage_mesh::{Channel, long_lived};
use ullage_model::{Change, Cluster, Name, Place, Purpose, Unit, Wait};
use ullage_proto::cache::{Cursor, WatchRequest, WatchResponse, cache_service_client::CacheServiceClient};

use crate::{Malformed, Wire};

/// Why a mirror stopped following its cache.
#[derive(Debug, thiserror::Error)]
pub enum MirrorError {
    /// The call failed.
    #[error("the watch failed")]
    Failed(#[from] Status),
    /// The cache ended the stream.
    #[error("the cache ended the watch")]
    Ended,
    /// The cache sent something that cannot be read.
    #[error(transparent)]
    Malformed(#[from] Malformed),
}

/// A copy of a cache's state.
#[derive(Debug, Default)]
pub struct Mirror {
    cluster: Cluster,
    /// `None` until a snapshot is whole.
    cursor: Option<Cursor>,
    /// Holds that are only ours so far, with the decision that made each.
    assumed: HashMap<Name, u64>,
    stream: Option<Streaming<WatchResponse>>,
}

impl Mirror {
    /// Starts following `cache`, from where this mirror left off if the cache still can.
    ///
    /// Whatever was assumed is dropped: if the cache took it, it is in the stream.
    pub async fn follow(&mut self, cache: &mut CacheServiceClient<Channel>) -> Result<(), MirrorError> {
        self.stream = None;
        self.forget_where(|_| true);
        self.stream =
            Some(cache.watch(long_lived(WatchRequest { resume_from: self.cursor })).await?.into_inner());
        Ok(())
    }

    /// Applies the next message from the cache. Safe to cancel.
    pub async fn advance(&mut self) -> Result<(), MirrorError> {
        let stream = self.stream.as_mut().ok_or(MirrorError::Ended)?;
        let response = stream.message().await?.ok_or(MirrorError::Ended)?;
        Ok(self.apply(response)?)
    }

    /// Applies one message of a watch.
    pub fn apply(&mut self, response: WatchResponse) -> Result<(), Malformed> {
        if response.reset {
            self.cluster = Cluster::default();
            self.assumed.clear();
        }
        // A message that is only half applied leaves nothing to resume from.
        self.cursor = None;
        // A kind of change from a newer cache concerns rules that this mirror's owner does not apply.
        for change in response.changes.into_iter().filter(|change| change.kind.is_some()) {
            let change = Change::from_wire(change)?;
            match &change {
                Change::Occupant(occupant) => self.assumed.remove(&occupant.uid),
                Change::OccupantRemoved(uid) => self.assumed.remove(uid),
                _ => None,
            };
            self.cluster.apply(change);
        }
        self.cursor = response.cursor;
        Ok(())
    }

    /// The position in the cache's history, once a snapshot is whole.
    pub fn cursor(&self) -> Option<Cursor> {
        self.cursor
    }

    /// Whether the mirror has everything up to `position`.
    pub fn has_reached(&self, position: Cursor) -> bool {
        self.cursor
            .is_some_and(|own| own.incarnation == position.incarnation && own.sequence >= position.sequence)
    }

    /// The state.
    pub fn cluster(&self) -> &Cluster {
        &self.cluster
    }

    /// The state, with no more changes to come.
    pub fn into_cluster(self) -> Cluster {
        self.cluster
    }

    /// Lets `place` add holds for `unit` to the state, and adds the room that it reserves. They last until the
    /// cache's word on them replaces them, or until `decision` is [forgotten](Self::forget).
    pub fn assume(
        &mut self,
        decision: u64,
        unit: &Unit,
        place: impl FnOnce(&mut Cluster) -> Result<Place, Wait>,
    ) -> Result<Place, Wait> {
        let outcome = place(&mut self.cluster);
        let (placements, rooms, purpose) = match &outcome {
            Ok(place) if !place.victims.is_empty() => (&[][..], place.rooms(unit), Purpose::Preempting),
            Ok(place) => (&place.placements[..], place.reserve.clone(), Purpose::LateMembers),
            Err(wait) => (&[][..], wait.reserve.clone(), Purpose::Starving),
        };
        self.assumed.extend(placements.iter().map(|placement| (placement.uid.clone(), decision)));
        // Room that the cache has reserved already is the cache's to change: a refusal could not put it back.
        if !rooms.is_empty() && self.cluster.reserved_for(&unit.key).next().is_none() {
            for occupant in unit.reservation(purpose).occupants(&rooms) {
                self.assumed.insert(occupant.uid.clone(), decision);
                self.cluster.apply(Change::Occupant(occupant));
            }
        }
        outcome
    }

    /// Drops the holds of a decision that the cache refused.
    pub fn forget(&mut self, decision: u64) {
        self.forget_where(|made_by| made_by == decision);
    }

    fn forget_where(&mut self, is_void: impl Fn(u64) -> bool) {
        for (uid, _) in self.assumed.extract_if(|_, decision| is_void(*decision)) {
            self.cluster.apply(Change::OccupantRemoved(uid));
        }
    }
}
