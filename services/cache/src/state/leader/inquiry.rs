//! What the leader tells people about its queue. Nothing is indexed for this, as they seldom ask.

use std::collections::BTreeSet;

use prost::Message;
use tonic::Status;
use ullage_k8s::Pod;
use ullage_mesh::clip;
use ullage_mirror::{MAX_UNIT_BYTES, Wire};
use ullage_model::{Cluster, Name};
use ullage_proto::cache::{
    GetStatusResponse, GetUnitRequest, GetUnitResponse, ListUnitsResponse, UnitStage, UnitStatus,
    get_unit_request,
};

use super::Leader;
use crate::state::{
    PodStore,
    store::{Rank, group_key, unit_key},
};

const MAX_LISTED: usize = 1000;
const FIRST_AHEAD: usize = 5;

pub(in crate::state) struct Inquiry<'a> {
    pub(in crate::state) leader: &'a Leader,
    pub(in crate::state) store: &'a PodStore,
    pub(in crate::state) cluster: &'a Cluster,
}

impl Inquiry<'_> {
    /// The part that only a leader has.
    pub(in crate::state) fn status(&self) -> GetStatusResponse {
        let Leader { term, dispatch, settings, .. } = self.leader;
        GetStatusResponse {
            term: Some(*term),
            schedulers: dispatch.names(),
            settings: settings.clone(),
            ..GetStatusResponse::default()
        }
    }

    pub(in crate::state) fn units(&self, limit: u32) -> ListUnitsResponse {
        let rank = |key| {
            let oldest = self.unbound(key).min_by_key(|pod| pod.created)?;
            Some(self.leader.queue.rank(key).cloned().unwrap_or_else(|| Rank::new(oldest.priority, oldest)))
        };
        let waiting = Vec::from_iter(self.store.unit_keys().filter_map(|key| Some((rank(key)?, key))));
        let limit = if limit == 0 { MAX_LISTED } else { MAX_LISTED.min(limit as usize) };
        ListUnitsResponse { total: waiting.len() as u32, units: self.first(waiting, limit) }
    }

    pub(in crate::state) fn unit(&self, request: GetUnitRequest) -> Result<GetUnitResponse, Status> {
        let namespace = request.namespace;
        let key = match request.name.ok_or_else(|| Status::invalid_argument("name a pod or a group"))? {
            get_unit_request::Name::Group(name) => Some(group_key(format_args!("{namespace}/{name}")))
                .filter(|key| self.store.has_unit(key))
                .ok_or_else(|| Status::not_found("no pod that this cache schedules is in that group"))?,
            get_unit_request::Name::Pod(name) => match self.store.pod_named(&namespace, &name) {
                Some(pod) => unit_key(pod),
                None => return self.bound_pod(namespace, name),
            },
        };
        let (queue, members) = (&self.leader.queue, self.store.members(&key));
        let ahead = Vec::from_iter(queue.ranks().filter(|&(rank, _)| Some(rank) < queue.rank(&key)));
        let nodes =
            BTreeSet::from_iter(members.filter_map(|pod| Some(&self.cluster.occupant(&pod.uid)?.node)));
        Ok(GetUnitResponse {
            status: Some(self.describe(&key)),
            unit: queue
                .find(&key)
                .map(|(unit, _)| unit.to_wire())
                .filter(|it| it.encoded_len() <= MAX_UNIT_BYTES),
            nodes: nodes.into_iter().take(MAX_LISTED).map(Name::to_string).collect(),
            ahead: ahead.len() as u32,
            first_ahead: self.first(ahead, FIRST_AHEAD),
        })
    }

    /// The roster forgets a lone pod once it is bound.
    fn bound_pod(&self, namespace: String, name: String) -> Result<GetUnitResponse, Status> {
        let mut pods =
            self.cluster.occupants().filter(|it| !it.held).filter_map(|it| Some((it, it.pod_info()?)));
        let (occupant, pod) = pods
            .find(|(_, pod)| pod.name == name && pod.namespace == namespace && !pod.is_nominated)
            .ok_or_else(|| Status::not_found("no such pod has room, or waits for this cache"))?;
        let (key, stage) = (format!("pod/{}", occupant.uid), UnitStage::Settled.into());
        let status = UnitStatus {
            key,
            namespace,
            name,
            priority: pod.priority,
            stage,
            placed: 1,
            ..Default::default()
        };
        Ok(GetUnitResponse {
            status: Some(status),
            nodes: vec![occupant.node.to_string()],
            ..Default::default()
        })
    }

    fn unbound(&self, key: &Name) -> impl Iterator<Item = &Pod> {
        self.store
            .members(key)
            .filter(|pod| pod.node.is_none() && !pod.terminating && !pod.phase.is_terminal())
    }

    fn first(&self, mut units: Vec<(impl Ord, &Name)>, count: usize) -> Vec<UnitStatus> {
        if units.len() > count {
            units.select_nth_unstable(count);
            units.truncate(count);
        }
        units.sort_unstable();
        units.into_iter().map(|(_, key)| self.describe(key)).collect()
    }

    fn describe(&self, key: &Name) -> UnitStatus {
        let (census, any) = (self.store.census(key, self.cluster), self.store.members(key).next());
        let stage = match self.leader.queue.find(key) {
            Some((_, stage)) => stage,
            None if !census.held.is_empty() => UnitStage::Binding,
            None if !census.waiting.is_empty() => UnitStage::Blocked,
            None if census.gated > 0 => UnitStage::Gated,
            None => UnitStage::Settled,
        };
        let told = self.unbound(key).find_map(|pod| self.leader.notices.latest(pod));
        UnitStatus {
            key: key.to_string(),
            namespace: any.map(|pod| pod.namespace.to_string()).unwrap_or_default(),
            name: any.map(|pod| pod.group.as_ref().unwrap_or(&pod.name).to_string()).unwrap_or_default(),
            priority: self.store.priority(&census, self.unbound(key).chain(census.live())),
            stage: stage.into(),
            waiting: (census.waiting.len() + census.gated) as u32,
            placed: census.live().count() as u32,
            waiting_since: self.unbound(key).map(|pod| pod.created).min().unwrap_or(0),
            reason: told.map(|told| clip(&told.reason)).unwrap_or_default(),
            message: told.map(|told| clip(&told.message)).unwrap_or_default(),
        }
    }
}
