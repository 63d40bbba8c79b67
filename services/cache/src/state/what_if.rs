//! The cache's own handlers and rules for forming units, with no leader and no writes.

use std::collections::BTreeSet;

use kube::api::ApiResource;
use serde_json::Value;
use tokio::time::Instant;
use ullage_k8s::{Condition, Kind};
use ullage_model::{Change, Cluster, Name, Unit};

use super::{
    Settings, State,
    handlers::{self, Handler, Registry},
    store::{PreEnqueue, is_group, unit_key},
};

type Add = fn(&mut State, &Value) -> Result<(), String>;

#[derive(Default)]
struct Kinds(Vec<(ApiResource, Add)>);

impl Registry for Kinds {
    fn add<H: Handler>(&mut self) {
        let add: Add = |state, object| ullage_k8s::decode(object).map(|it| H::add(state, it, Instant::now()));
        self.0.push((H::Object::resource(), add));
    }
}

/// A cache's state that belongs to no cluster, for working out what would happen.
pub struct WhatIf {
    state: State,
    kinds: Kinds,
}

impl WhatIf {
    /// It starts as `cluster`, and answers to `scheduler_names`.
    pub fn new(cluster: Cluster, scheduler_names: Vec<Name>) -> Self {
        let settings = Settings { scheduler_names, namespace: Name::default(), times: Default::default() };
        let (mut state, mut kinds) =
            (State::new(settings, Default::default(), Default::default()), Kinds::default());
        *state.cluster_state.scratch() = cluster;
        handlers::register_all(&mut kinds);
        Self { state, kinds }
    }

    /// The kinds that bear on scheduling.
    pub fn kinds(&self) -> impl Iterator<Item = &ApiResource> {
        self.kinds.0.iter().map(|(resource, _)| resource)
    }

    /// Adds or replaces an object as the API server would serve it. Returns whether it is of one of those kinds.
    pub fn add(&mut self, object: &Value) -> Result<bool, String> {
        let mut kinds = self.kinds.0.iter();
        let found =
            kinds.find(|(it, _)| object["kind"] == *it.kind && object["apiVersion"] == *it.api_version);
        found.map_or(Ok(false), |(_, add)| add(&mut self.state, object).map(|()| true))
    }

    /// The keys of the units of the pods with these UIDs, most urgent first. Call it once all objects are added.
    pub fn queue<'a>(&mut self, uids: impl Iterator<Item = &'a Name>) -> Vec<Name> {
        let State { store, cluster_state, .. } = &mut self.state;
        for key in store.unit_keys().filter(|key| is_group(key)) {
            let gang = store.gang(&store.census(key, cluster_state.cluster()));
            cluster_state.apply(Change::Gang(key.clone(), gang));
        }
        let (mut seen, cluster) = (BTreeSet::new(), cluster_state.cluster());
        let keys = uids.filter_map(|uid| store.pod(uid)).map(unit_key);
        let mut keys: Vec<_> = keys.filter(|key| seen.insert(key.clone())).collect();
        // The sort is stable, so the order of the files stands for age.
        keys.sort_by_cached_key(|key| match store.need(key, &store.census(key, cluster), cluster) {
            PreEnqueue::Schedulable(_, rank) => Some(rank.priority),
            PreEnqueue::Nothing | PreEnqueue::Blocked(_) => None,
        });
        keys
    }

    /// The unit that a scheduler would be given, or why there would be none. `None` if no pod of it waits.
    pub fn unit(&self, key: &Name) -> Option<Result<Unit, Condition>> {
        let (store, cluster) = (&self.state.store, self.state.cluster_state.cluster());
        match store.need(key, &store.census(key, cluster), cluster) {
            PreEnqueue::Nothing => None,
            PreEnqueue::Blocked(why) => Some(Err(why)),
            PreEnqueue::Schedulable(unit, _) => Some(Ok(*unit)),
        }
    }

    /// The UID and `NAMESPACE/NAME` of each pod of the unit that has no room.
    pub fn waiting(&self, key: &Name) -> Vec<(Name, String)> {
        let census = self.state.store.census(key, self.state.cluster_state.cluster());
        census
            .waiting
            .iter()
            .map(|pod| (pod.uid.clone(), format!("{}/{}", pod.namespace, pod.name)))
            .collect()
    }

    /// For placing units in.
    pub fn cluster(&mut self) -> &mut Cluster {
        self.state.cluster_state.scratch()
    }
}
